"""What a chart draws in one colour: a run, or the mean of runs that differ only in their seed."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rljob.driver.changes import breaks, changes_between, of_the_result
from rljob.report.curves import Curve, mean_curve
from rljob.report.run import RunView
from rljob.stats.catalogue import scored_in

SEED = "training.seed"
LAST_STEPS = 10  # over which the training reward or loss is averaged


class Score(NamedTuple):
    """A stat's latest value, as the page prints it."""

    text: str
    note: str = ""  # what it is of, or leaves out


class Series:
    """One run, or several seeds of one job. Of several, a curve is their mean with its standard error."""

    def __init__(self, name: str, runs: Sequence[RunView]) -> None:
        self.name = name
        self.runs = runs
        self.curves = runs[0].curves
        self.settings = runs[0].settings
        if len(runs) > 1:
            keys = sorted({key for run in runs for key in run.curves if not key.endswith("/stderr")})
            self.curves = {key: mean_curve([run.curves[key] for run in runs if key in run.curves]) for key in keys}
            self.settings = self.settings | {SEED: sorted(run.settings[SEED] for run in runs)}
        self.sets = scored_in(self.curves)

    def for_script(self, points: int, has_timeline: bool) -> dict[str, Any]:
        """What `page.js` draws."""
        curves = {key: curve.points(points) for key, curve in self.curves.items()}
        return {"name": self.name, "curves": curves, "timeline": self.runs[0].timeline if has_timeline else None}

    def progress(self) -> str:
        unfinished = sum(not run.record.get("finished") for run in self.runs)
        if len(self.runs) == 1:
            return "unfinished" if unfinished else ""
        return f"{len(self.runs)} seeds" + (f", {unfinished} unfinished" if unfinished else "")

    def training(self) -> Score | None:
        """The mean of the last steps that all its runs have, of those that have any."""
        curves = [run.curves[run.key] for run in self.runs if run.key in run.curves]
        if not curves:
            return None
        last = min(curve.steps[-1] for curve in curves)
        ends = [curve.values[curve.steps <= last][-LAST_STEPS:] for curve in curves]
        means = [end[np.isfinite(end)].mean() for end in ends if np.isfinite(end).any()]
        if not means:
            return None
        error = np.std(means, ddof=1) / np.sqrt(len(means)) if len(means) > 1 else np.nan
        return Score(
            _with_error(float(np.mean(means)), error), f"{self.runs[0].label}, {self._about(last, len(means))}"
        )

    def evaluation(self, name: str, stat: str = "reward/avg") -> Score | None:
        """A stat of a set, or of a part of one, at the set's latest evaluation that the most runs have."""
        evaluated = self.curves.get(f"eval/{name}/groups/failed") or self.curves.get(f"eval/{name}/reward/avg")
        if not evaluated:
            return None
        counts = np.ones_like(evaluated.steps) if evaluated.counts is None else evaluated.counts
        step = evaluated.steps[counts == counts.max()][-1]
        failed = sum(_at(run.curves, f"eval/{name}/groups/failed", step, 0) for run in self.runs)
        left_out = f", without {failed:,.0f} failed prompt{'s' * (failed != 1)}" if failed else ""
        key = f"eval/{name}/{stat}"
        values = [_at(run.curves, key, step, np.nan) for run in self.runs]
        if not (scored := np.isfinite(values).sum()):
            return Score("", f"step {step:,.0f}{left_out}")
        curve = self.curves[key]
        [index] = np.flatnonzero(curve.steps == step)[-1:]
        error = np.nan if curve.errors is None else curve.errors[index]
        text = f"{curve.values[index]:,.0f}" if stat == "prompts" else _with_error(curve.values[index], error)
        return Score(text, self._about(step, scored) + left_out)

    def evaluation_table(self) -> tuple[list[str], list[str]]:
        """The rows, which are each set and then its parts, and the stats that any set has."""
        parts = scored_in(self.curves, by_column=True)
        rows = sorted([*self.sets, *parts], key=lambda name: (name.partition("=")[0].split("/"), name))
        stats = ["prompts", "reward/avg", "accuracy"]
        ks = {key.rpartition("/pass@")[2] for key in self.curves if key.startswith("eval/") and "/pass@" in key}
        stats += [f"pass@{k}" for k in sorted(int(k) for k in ks if k.isdecimal())]
        return rows, [stat for stat in stats if any(f"eval/{name}/{stat}" in self.curves for name in self.sets)]

    def verdicts(self) -> dict[str, list[tuple[str, str]]]:
        """For learning and for health, each answer among its runs, with its tone."""
        answers = {"learning": [run.learning for run in self.runs], "health": [run.health for run in self.runs]}
        told: dict[str, list[tuple[str, str]]] = {}
        for question, some in answers.items():
            counts = Counter((answer.tone, answer.headline) for answer in some).most_common()
            told[question] = [
                (tone, f"{headline} ({count} of {len(some)})" if len(some) > 1 else headline)
                for (tone, headline), count in counts
            ]
        return told

    def _about(self, step: float, runs: int) -> str:
        return f"step {step:,.0f}" + (f", {runs} of {len(self.runs)} seeds" if runs < len(self.runs) else "")


def series_of(runs: Sequence[RunView]) -> list[Series]:
    """The runs in their order, with the seeds of one job together."""
    groups: list[list[RunView]] = []
    for run in runs:
        group = next((group for group in groups if _is_another_seed(run, group)), None)
        if group:
            group.append(run)
        else:
            groups.append([run])
    patterns = [_pattern([run.name for run in group]) for group in groups]
    found = []
    for pattern, group in zip(patterns, groups, strict=True):
        is_telling = pattern != "*" and patterns.count(pattern) == 1
        found.append(Series(pattern if is_telling else f"{group[0].name} and {len(group) - 1} more", group))
    return found


def _is_another_seed(run: RunView, group: Sequence[RunView]) -> bool:
    """Whether it has a new seed, and is otherwise the same job, with the same code, data and history of changes."""
    first = group[0]
    if run.settings | {SEED: 0} != first.settings | {SEED: 0}:
        return False
    if any(run.settings.get(SEED) == other.settings.get(SEED) for other in group):
        return False
    is_same = of_the_result(changes_between(first.record, run.record)).keys() == {SEED}
    return is_same and _history(first) == _history(run)


def _history(run: RunView) -> list[str]:
    """Forks of one step are alike, though one may have kept its parent's seed."""
    return breaks(run.record | {"parent": None})


def _pattern(names: list[str]) -> str:
    """What the names begin and end with, around a star."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names)  # noqa: RUF071 - by character
    end = os.path.commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end}"


def _at(curves: Mapping[str, Curve], key: str, step: float, otherwise: float) -> float:
    values = curves[key].values[curves[key].steps == step] if key in curves else []
    return float(values[-1]) if len(values) else otherwise


def _with_error(value: float, error: float) -> str:
    return f"{value:.3f} ± {error:.3f}" if np.isfinite(error) else f"{value:.3f}"
