"""An evaluation set's results: its stats, each score's standard error, and the scores by a column's values."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from rljob.core.episode import Group, Prompt
from rljob.data import is_blank
from rljob.data.prompts import column_of
from rljob.driver.metrics import episode_stats
from rljob.errors import UserError
from rljob.stats.catalogue import error_key
from rljob.stats.summary import Stats, Summary

MOST_VALUES = 64  # of a `groupBy` column in one set
_LONGEST_VALUE = 80  # characters


class SetResults:
    """Gathers the prompts of one set as they end."""

    def __init__(self, name: str, column: str | None) -> None:
        self.stats = Stats()
        self._name = name
        self._column = column
        # By the prefix of their keys and then by name: a score's summary for each prompt.
        self._scores: defaultdict[str, defaultdict[str, list[Summary]]] = defaultdict(lambda: defaultdict(list))

    def add(self, prompt: Prompt, group: Group) -> None:
        stats = evaluation_stats(group)
        self.stats.merge(stats, prefix=f"eval/{self._name}/")
        scores = {name: summary for name, summary in stats.summaries.items() if _is_score(name)}
        for prefix in self._prefixes(prompt):
            self.stats.total(f"{prefix}prompts", 1)
            self.stats.total(f"{prefix}groups/failed", 0)
            for name, summary in scores.items():
                self._scores[prefix][name].append(summary)

    def add_failure(self, prompt: Prompt) -> None:
        for prefix in self._prefixes(prompt):
            self.stats.total(f"{prefix}groups/failed", 1)

    def values(self) -> dict[str, float]:
        """The keys for `metrics.jsonl`."""
        values = self.stats.flatten()
        for prefix, scores in self._scores.items():
            for name, prompts in scores.items():
                key = prefix + ("reward/avg" if name == "reward" else name)
                values[key] = _mean(prompts)
                if len(prompts) > 1:
                    values[error_key(key)] = standard_error(prompts)
        return dict(sorted(values.items()))

    def _prefixes(self, prompt: Prompt) -> list[str]:
        whole = f"eval/{self._name}/"
        if not self._column:
            return [whole]
        return [whole, f"{whole}{self._column}={_value_of(prompt, self._column, 'evaluation.groupBy')}/"]


def evaluation_stats(group: Group) -> Stats:
    """The stats of one evaluated prompt, with the unbiased estimate of pass@k."""
    stats = episode_stats([group])
    samples = len(group.episodes)
    verdicts = Counter(episode.is_correct for episode in group.episodes)
    if samples > 1 and not verdicts[None]:
        for k in {samples, *(2**power for power in range(samples.bit_length()))}:
            stats.average(f"pass@{k}", 1 - math.comb(verdicts[False], k) / math.comb(samples, k))
    return stats


def standard_error(prompts: Sequence[Summary]) -> float:
    """The standard error of the episodes' mean, clustered by prompt: the episodes of one prompt are not independent.

    Where all prompts have as many episodes, it is the standard deviation of their means over the root of their number.
    """
    mean = _mean(prompts)
    spread = math.hypot(*(prompt.sum - mean * prompt.count for prompt in prompts))
    return spread * math.sqrt(len(prompts) / (len(prompts) - 1)) / sum(prompt.count for prompt in prompts)


def check_group_by(prompts: Sequence[Prompt], column: str, setting: str, own_setting: str) -> None:
    """Refuses a column that a row lacks, or that has too many values. `own_setting` is the set's own `groupBy`."""
    way_out = f'To report this set only as a whole, set {own_setting} to "".'
    values = set()
    for prompt in prompts:
        try:
            values.add(_value_of(prompt, column, setting))
        except UserError as error:
            raise UserError(f"{prompt.source}, row {prompt.row + 1}: {error} {way_out}") from None
    if len(values) > MOST_VALUES:
        raise UserError(
            f"{setting} is {column!r}, which has {len(values):,} values in {prompts[0].source}, and the limit is "
            f"{MOST_VALUES}. Name a coarser column, or make one with data.transform. {way_out}"
        )


def _value_of(prompt: Prompt, column: str, setting: str) -> str:
    """The row's value as it stands in a stat's key: printable, short, and apart from every other value."""
    value = column_of(prompt.fields, column, setting)
    if is_blank(value):
        return "(none)"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    shown = "".join(each if each.isprintable() else " " for each in text[:_LONGEST_VALUE])
    if shown == text:
        return text
    return f"{shown}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:6]}"


def _is_score(name: str) -> bool:
    return name in ("reward", "accuracy") or name.startswith("pass@")


def _mean(prompts: Sequence[Summary]) -> float:
    return sum(prompt.sum for prompt in prompts) / sum(prompt.count for prompt in prompts)
