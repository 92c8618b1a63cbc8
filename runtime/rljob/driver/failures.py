"""Keeps count of failed tries: by cause, for the log, and by producer, to tell when one should be replaced."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field

from rljob.core.episode import Prompt
from rljob.redaction import redact

log = logging.getLogger(__name__)

FAILED_PROMPTS = 8  # in a row, after which a producer is replaced
LATE_PROMPTS = 2  # likewise
CRASHES = 3  # one after the other, with no group made in between, end the attempt
MAX_CAUSES = 50
MAX_VARIANTS = 10  # of one kind, such as those that differ only in an id, which would crowd out other kinds
_KIND_CHARACTERS = 80
_CAUSE_CHARACTERS = 1000
_DETAIL = re.compile(r"'[^']*'|\"[^\"]*\"|\d+")
_OTHERS = "other causes"


class Causes:
    """How often each error's text has come, in bounded memory."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._variants: Counter[str] = Counter()  # by kind

    def add(self, error: Exception) -> str:
        """Counts an error, and returns the cause that it is counted under."""
        cause = _one_line(error)
        if cause not in self.counts:
            kind = _DETAIL.sub("#", cause)[:_KIND_CHARACTERS]
            if self._variants[kind] >= MAX_VARIANTS:
                cause = f"others like: {kind}"
            elif len(self.counts) >= MAX_CAUSES:
                cause = _OTHERS
            else:
                self._variants[kind] += 1
        self.counts[cause] += 1
        return cause

    def lines(self, most: int | None = None) -> list[str]:
        """A line for each cause, the commonest first. What is past `most` is summed up in one more line."""
        shown = self.counts.most_common(most)
        rest = self.counts.total() - sum(count for _, count in shown)
        return [f"{count:,} x {cause}" for cause, count in [*shown, (_OTHERS, rest)] if count]


class FailureLog:
    """Logs a cause when it first comes, and how often each came whenever it is asked to sum up."""

    def __init__(self) -> None:
        self._causes = Causes()
        self._told: set[str] = set()  # in this period or the one before

    def add(self, where: str, error: Exception) -> None:
        cause = self._causes.add(error)
        if cause not in self._told:
            self._told.add(cause)
            log.warning("A try at %s failed: %s", where, error)

    def sum_up(self) -> None:
        """Logs the counts, and starts a new period."""
        counts = self._causes.counts
        if counts:
            log.warning(
                "Failed tries since the last count: %s\n  %s", counts.total(), "\n  ".join(self._causes.lines())
            )
        self._told = set(counts)
        self._causes = Causes()


@dataclass
class _Streak:
    """A producer's failures since its last success. Tries at one prompt count once."""

    failed: set[tuple[str, int, int]] = field(default_factory=set)
    late: set[tuple[str, int, int]] = field(default_factory=set)
    successes_before: int = 0  # of all producers


class ProducerHealth:
    """Tells a broken producer from a broken job."""

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._successes = 0
        self._crashes = 0  # since the last success. Those of producers that were up together count as one.
        self._crashes_at_join: dict[str, int] = {}  # of the producers that are up

    def joined(self, producer: str) -> None:
        self._crashes_at_join[producer] = self._crashes

    def succeeded(self, producer: str) -> None:
        self._successes += 1
        self._streaks.pop(producer, None)
        if self._crashes:
            self._crashes = 0
            self._crashes_at_join = dict.fromkeys(self._crashes_at_join, 0)

    def forget(self, producer: str) -> None:
        self._streaks.pop(producer, None)
        self._crashes_at_join.pop(producer, None)

    def crashed(self, producer: str) -> bool:
        """Returns whether to give up: producers keep crashing, and none is up that has outlived two of the crashes."""
        self._crashes = max(self._crashes, self._crashes_at_join.pop(producer) + 1)
        has_survivor = any(self._crashes - before >= 2 for before in self._crashes_at_join.values())
        return self._crashes >= CRASHES and not has_survivor

    def failed(self, producer: str, prompt: Prompt, late: bool) -> bool:
        """Returns whether to replace the producer: it seems to hang, or it keeps failing where others do not."""
        streak = self._streaks.setdefault(producer, _Streak(successes_before=self._successes))
        (streak.late if late else streak.failed).add((prompt.source, prompt.epoch, prompt.row))
        others_succeed = self._successes > streak.successes_before
        return len(streak.late) >= LATE_PROMPTS or (len(streak.failed) >= FAILED_PROMPTS and others_succeed)


def _one_line(error: Exception) -> str:
    """An error on one line, with both its ends. It is redacted first, as a cut secret could not be recognised."""
    text = " ".join(redact(str(error)).split()) or type(error).__name__
    half = _CAUSE_CHARACTERS // 2
    return text if len(text) <= _CAUSE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
