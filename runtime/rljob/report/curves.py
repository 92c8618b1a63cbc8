"""A run's stats as curves, the charts that every report shows, and whether the reward has moved by more than chance."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rljob.stats.catalogue import error_key

MAX_POINTS = 400  # of one curve, which is about one for each pixel
MAX_LINES = 8  # of one run in one chart
MIN_STEPS = 8
STANDARD_ERRORS = 2.5  # that a change must exceed, which noise alone rarely does
_SET = "((?:(?!/user/|/reward/)[^=])+)"  # its name may hold slashes
EVAL_REWARD = f"eval/{_SET}/reward/avg"
EVAL_FAILURES = f"eval/{_SET}/groups/failed"


@dataclass(frozen=True)
class Curve:
    """One stat over a run. Each array has the shape [points]."""

    steps: NDArray[np.float64]
    seconds: NDArray[np.float64]  # of training so far
    values: NDArray[np.float64]  # NaN where the stat was not finite
    errors: NDArray[np.float64] | None = None  # standard errors: over a run's prompts, or over runs
    counts: NDArray[np.float64] | None = None  # the runs that each value is the mean of

    @property
    def finite(self) -> NDArray[np.float64]:
        return self.values[np.isfinite(self.values)]

    def points(self, most: int = MAX_POINTS) -> dict[str, list[float | None]]:
        """A long curve is averaged over stretches of steps, and keeps their extremes so that no spike is lost.

        One with standard errors keeps those instead, since a chart has room for one band.
        """
        columns = {"steps": self.steps, "seconds": self.seconds, "values": self.values}
        if self.errors is not None:
            columns["errors"] = self.errors
        if self.counts is not None:
            columns["counts"] = self.counts
        if len(self.values) > most:
            starts = np.linspace(0, len(self.values), most, endpoint=False).astype(int)
            ends = np.append(starts[1:], len(self.values)) - 1
            columns = {name: column[ends] for name, column in columns.items()}
            columns["values"] = _means(self.values, starts)
            if self.errors is None:
                columns["lows"] = np.fmin.reduceat(self.values, starts)
                columns["highs"] = np.fmax.reduceat(self.values, starts)
            else:
                columns["errors"] = _means(self.errors, starts)
        return {
            name: [None if math.isnan(value) else float(f"{value:.7g}") for value in column.tolist()]
            for name, column in columns.items()
        }


def _means(values: NDArray[np.float64], starts: NDArray[np.int64]) -> NDArray[np.float64]:
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=float)
    return np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """The mean at each step, of the runs that have a finite value there, with its standard error."""
    steps, places = np.unique(np.concatenate([curve.steps for curve in curves]), return_inverse=True)
    values = np.concatenate([curve.values for curve in curves])
    counts = np.bincount(places, np.isfinite(values)).astype(float)
    means = np.bincount(places, np.nan_to_num(values)) / np.where(counts, counts, np.nan)
    squares = np.bincount(places, np.nan_to_num(values - means[places]) ** 2)
    errors = np.sqrt(squares / np.where(counts > 1, counts * (counts - 1), np.nan))
    seconds = np.bincount(places, np.concatenate([curve.seconds for curve in curves])) / np.bincount(places)
    return Curve(steps, np.maximum.accumulate(seconds), means, errors, counts)


def curves_of(lines: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
    seconds = 0.0
    for line in lines:
        step = line["step"]
        seconds += line.get("time/step") or 0
        for key, value in line.items():
            if key != "step" and (value is None or isinstance(value, int | float)):
                columns[key].extend((step, seconds, math.nan if value is None or math.isinf(value) else value))
    curves = {key: Curve(*np.frombuffer(column).reshape(-1, 3).T) for key, column in sorted(columns.items())}
    for key, curve in curves.items():
        if key.startswith("eval/") and (errors := curves.get(error_key(key))):
            by_step = dict(zip(errors.steps, errors.values, strict=True))
            curves[key] = replace(curve, errors=np.array([by_step.get(step, math.nan) for step in curve.steps]))
    return curves


class Chart(NamedTuple):
    """A chart that every report shows, if a run has data for it."""

    title: str
    keys: str  # a pattern, whose group names the line
    format: str = ""  # in d3's notation
    least: int = 1  # lines, below which it would repeat another chart
    only_if_any: bool = False  # whether to leave it out while all its values are 0
    without: str = ""  # a key, if the chart is only for runs that lack it


CHARTS = {
    "Learning": [
        Chart("Reward", "reward/avg"),
        Chart("Loss", "loss", without="reward/avg"),
        Chart("Evaluation reward", EVAL_REWARD),
        Chart("Failed evaluation prompts, which its reward leaves out", EVAL_FAILURES, only_if_any=True),
        Chart("Reward by part", "reward/(.+)/avg", least=2),
        Chart("Reward by source", "source/(.+)/reward/avg", least=2),
        Chart("Length, in sampled tokens", "length/avg"),
        Chart("Turns and tool calls", "(turns|tool_calls|tool_errors)/avg"),
        Chart("Groups in a step", "groups/(.+)"),
    ],
    "Health": [
        Chart("Entropy", "entropy/avg"),
        Chart("Gradient norm", "grad_norm"),
        Chart("Log-probability gap", "logprob_gap/avg"),
        Chart("KL from the reference", "kl/avg"),
        Chart("KL from the teacher", "teacher_kl/avg"),
        Chart("Value loss", "critic/loss"),
        Chart("Why episodes stop", "stop/(.+)", ".0%"),
    ],
    "Speed": [
        Chart("Seconds in a step", "time/(step|train|publish_wait|checkpoint|handover)"),
        Chart("Idle share", "idle/(.+)", ".0%"),
        Chart("Tokens a second", "throughput/(.+)"),
        Chart("Staleness, in versions", "staleness/(avg|max)"),
    ],
}


def charts_for(runs: Collection[Mapping[str, Curve]]) -> dict[str, list[dict[str, Any]]]:
    """By section, the charts that some run has data for, each with its lines as (key, name)."""
    keys = sorted({key for curves in runs for key in curves})
    moving = {key for curves in runs for key, curve in curves.items() if curve.finite.any()}
    sections: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for section, charts in CHARTS.items():
        for chart in charts:
            if all(chart.without in curves or not curves for curves in runs):
                continue
            lines = [(key, "".join(match.groups())) for key in keys if (match := re.fullmatch(chart.keys, key))]
            # Lines that stay at zero would crowd out the others.
            lines = [line for line in lines if line[0] in moving] or ([] if chart.only_if_any else lines)
            if len(lines) >= chart.least:
                sections[section].append({"title": chart.title, "format": chart.format, "lines": lines[:MAX_LINES]})
    return sections


class Assessment(NamedTuple):
    """The answer to one of the page's questions about a run."""

    tone: Literal["good", "bad", "neutral"]
    headline: str
    details: list[str]


class Change(NamedTuple):
    """A reward at two moments of a run."""

    before: float
    after: float
    error: float  # the standard error of their difference
    words: str

    @property
    def direction(self) -> int:
        difference = self.after - self.before
        is_clear = abs(difference) > STANDARD_ERRORS * self.error and not math.isclose(self.before, self.after)
        return int(math.copysign(1, difference)) if is_clear else 0


def assess_learning(
    curves: Mapping[str, Curve], evaluation_samples: int, label: str = "reward", key: str = "reward/avg"
) -> Assessment:
    """`label` and `key` are the stat that training improves: a reward, or else a loss, which should fall."""
    evaluations = list(_evaluation_changes(curves, evaluation_samples))
    sign = 1 if key == "reward/avg" else -1
    training = _training_changes(curves[key], sign) if key in curves else None
    changes = [training[0], *evaluations] if training else evaluations
    details = [change.words for change in changes] + list(_left_out(curves))
    directions = {change.direction for change in changes}
    if training and training[1].direction < 0 and training[0].direction >= 0:
        return Assessment("bad", "Rose, then fell" if sign > 0 else "Fell, then rose", [*details, training[1].words])
    if sign < 0 and training and training[0].direction:
        if training[0].direction < 0:
            return Assessment("bad", f"No: the {label} rises", details)
        if -1 in directions:
            return Assessment("bad", f"Mixed: the {label} falls, and so does a reward", details)
        return Assessment("good", f"Yes: the {label} falls", details)
    if {1, -1} <= directions:
        return Assessment("bad", "Mixed: one reward rises and another falls", details)
    if -1 in directions:
        return Assessment("bad", "No: the reward falls", details)
    if 1 in directions:
        return Assessment("good", "Yes: the reward rises", details)
    if not training:
        return Assessment("neutral", "Too early to tell", [*details, f"A trend takes {MIN_STEPS} steps."])
    return Assessment("neutral", "No clear change", details)


def _training_changes(curve: Curve, sign: int) -> tuple[Change, Change] | None:
    """To the last steps from the first ones, and from the best ones. `sign` is -1 where lower is better."""
    values = sign * curve.finite
    if len(values) < MIN_STEPS:
        return None
    window = max(min(len(values) // 4, 10), min(len(values) // 10, 50))
    means = np.convolve(values, np.full(window, 1 / window), "valid")
    # The noise is read off the differences of neighbouring steps, which a trend hardly moves.
    error = math.sqrt(np.mean(np.diff(values) ** 2) / window)
    error *= 1 + 3 / len(values)  # few steps say little about it, as in Student's t
    first, best, last = means[0], means.max(), means[-1]
    step = curve.steps[np.isfinite(curve.values)][means.argmax() + window // 2]
    # The best of many windows is high by chance, and a dip that is small beside the rise is no fall.
    fall_error = max(2 * error, (best - first) / 4 / STANDARD_ERRORS)
    return (
        Change(first, last, error, f"Training: {sign * first:.3g} → {sign * last:.3g} (first and last {window} steps)"),
        Change(best, last, fall_error, f"It was {sign * best:.3g} around step {step:.0f}."),
    )


def _evaluation_changes(curves: Mapping[str, Curve], samples: int) -> Iterator[Change]:
    for key, curve in curves.items():
        if (match := re.fullmatch(EVAL_REWARD, key)) and len(curve.finite) > 1:
            first, last = curve.steps[np.isfinite(curve.values)][[0, -1]]
            (before, one), (after, other) = (_evaluation(curves, match[1], step, samples) for step in (first, last))
            ends = " → ".join(_in_words(curve, step) for step in (first, last))
            words = f"Evaluation on {match[1]}: {ends} (steps {first:.0f} and {last:.0f})"
            yield Change(before, after, math.sqrt(one + other), words)


def _in_words(curve: Curve, step: float) -> str:
    index = np.searchsorted(curve.steps, step)
    error = math.nan if curve.errors is None else curve.errors[index]
    return f"{curve.values[index]:.3g}" + ("" if math.isnan(error) else f" ± {error:.2g}")


def _left_out(curves: Mapping[str, Curve]) -> Iterator[str]:
    """For each set, the prompts that its first and last evaluations could not score."""
    for key, curve in curves.items():
        if match := re.fullmatch(EVAL_FAILURES, key):
            ends = {curve.steps[end]: curve.values[end] for end in (0, -1) if curve.values[end]}
            if counts := " and ".join(f"{count:,.0f} at step {step:.0f}" for step, count in ends.items()):
                yield f"Prompts of {match[1]} failed, and its reward leaves them out: {counts}."


def _evaluation(curves: Mapping[str, Curve], name: str, step: float, samples: int) -> tuple[float, float]:
    """The mean reward and its variance, or NaN where that is not known.

    rljob 0.1.0 recorded no standard error, so its runs get the most that the variance can be (the Bhatia-Davis bound).
    """

    def at(key: str) -> float:
        curve = curves.get(f"eval/{name}/{key}")
        return float(np.interp(step, curve.steps, curve.values)) if curve and step in curve.steps else math.nan

    mean = at("reward/avg")
    prompts = at("prompts")
    variance = at("reward/stderr") ** 2
    if math.isnan(prompts):
        prompts = at("tokens/generated") / at("length/avg") / samples
    if math.isnan(variance):
        variance = abs((at("reward/max") - mean) * (mean - at("reward/min"))) / prompts
    # One prompt's worth of doubt stays even where all rewards were equal.
    variance += (mean / prompts) ** 2
    # The prompts that failed might have scored anything.
    failed = np.nan_to_num(at("groups/failed"))
    bias = failed / (prompts + failed) * max(at("reward/max") - at("reward/min"), abs(mean))
    return mean, variance + (bias / STANDARD_ERRORS) ** 2
