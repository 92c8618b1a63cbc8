"""The latest stats as Prometheus metrics. Names that users choose become label values, never metric names."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from rljob.stats.catalogue import look_up

log = logging.getLogger(__name__)

STEP_BUCKETS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, float("inf"))
MOST_NAMES = {"key": 100, "part": 32}  # the labels whose values users' code makes up while it runs

# Metrics of the run rather than of one step: type, labels and meaning.
RUN_METRICS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "step": ("gauge", (), "Steps trained. The stats of a step in the same scrape are this step's."),
    "total_steps": ("gauge", (), "Steps in the whole run."),
    "remaining_seconds": ("gauge", (), "An estimate of the time left."),
    "evaluated_step": ("gauge", (), "The step of the latest evaluation."),
    "checkpoint_step": ("gauge", (), "The step of the latest committed checkpoint."),
    "checkpoint_timestamp_seconds": ("gauge", (), "When a checkpoint was last committed, or else the attempt began."),
    "checkpoint_interval_seconds": ("gauge", (), "checkpoint.everySeconds, or the interval that the driver chose."),
    "step_timestamp_seconds": ("gauge", (), "When the latest step ended, or else the attempt began."),
    "progress_timestamp_seconds": ("gauge", (), "When anything last moved: a stage, a group, a step, a checkpoint."),
    "producers": ("gauge", (), "Engines that are up."),
    "stage": ("gauge", ("stage",), "1 for the stage that the driver is in, and 0 for the others."),
    "bottleneck": ("gauge", ("cause",), "1 for what limits the pace of recent steps, and 0 for the others."),
    "warning": ("gauge", ("check",), "1 for each health check that recent steps fail, and 0 for the others."),
    "unexported_keys": ("gauge", (), "Keys of the latest step and evaluation that are over the limit on names."),
    "generated_tokens_total": ("counter", (), "Tokens sampled for training."),
    "generated_episodes_total": ("counter", (), "Episodes scored for training."),
    "tries_total": ("counter", ("outcome",), "Tries at a group, done or failed. It also counts between steps."),
    "idle_seconds_total": ("counter", ("role",), "How long the consumers, and the average producer, were idle."),
    "settled_prompts_total": ("counter", ("outcome",), "Prompts settled: trained, filtered, failed or stale."),
    "failed_reward_calls_total": ("counter", (), "Calls of rewards that failed."),
    "skipped_steps_total": ("counter", (), "Steps with non-finite gradients."),
    "accelerator_seconds_total": ("counter", ("role",), "Accelerators times the duration of steps."),
    "step_duration_seconds": ("histogram", (), "The time from step to step."),
}

Series = Mapping[tuple[str, ...], float]  # by a metric's name and then its labels' values


class Exporter(Collector):
    """The driver's collector. One thread writes it, and a scrape sees one whole `show`, never parts of two."""

    def __init__(self, namespace: str, name: str) -> None:
        self._labels = {"namespace": namespace, "rljob": name}
        self._names: dict[str, set[str]] = {label: set() for label in MOST_NAMES}
        self._latest: dict[str, Mapping[str, float]] = {"step": {}, "evaluation": {}}
        self._unexported = {"step": 0, "evaluation": 0}
        self._has_warned = False
        # Gauges miss the steps that fall between two scrapes; these do not. They start at 0, for `rate` to see.
        self._totals = _gains({}, []) | {("tries_total", "done"): 0, ("tries_total", "failed"): 0}
        self._durations = ((0,) * len(STEP_BUCKETS), 0.0)
        self.show({})

    def add_step(self, values: Mapping[str, float], outcomes: Sequence[str]) -> None:
        self._keep("step", values)
        for series, gain in _gains(values, outcomes).items():
            self._totals[series] = self._totals.get(series, 0) + gain
        counts, total = self._durations
        seconds = values["time/step"]
        counts = tuple(count + (seconds <= bound) for count, bound in zip(counts, STEP_BUCKETS, strict=True))
        self._durations = counts, total + seconds

    def add_evaluation(self, values: Mapping[str, float]) -> None:
        self._keep("evaluation", values)

    def add_try(self, failed: bool) -> None:
        self._totals["tries_total", "failed" if failed else "done"] += 1

    def forget_steps(self) -> None:
        """For an attempt that goes back to a checkpoint."""
        self._keep("step", {})
        self._keep("evaluation", {})

    def show(self, gauges: Series) -> None:
        """Makes these gauges of the run visible, together with all that has been added."""
        series = {**gauges, **self._totals, ("unexported_keys",): sum(self._unexported.values())}
        self._shown = series, tuple(self._latest.values()), self._durations

    def collect(self) -> Iterator[Metric]:
        series, latest, (counts, total) = self._shown
        families: dict[str, Metric] = {}
        for (name, *values), value in series.items():
            kind, labels, meaning = RUN_METRICS[name]
            family = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
            families.setdefault(name, family(f"rljob_{name}", meaning))
            families[name].add_sample(f"rljob_{name}", self._labels | dict(zip(labels, values, strict=True)), value)
        for key, value in (item for values_of_one in latest for item in values_of_one.items()):
            if found := look_up(key):
                stat, own = found
                families.setdefault(stat.metric, GaugeMetricFamily(f"rljob_{stat.metric}", stat.meaning))
                families[stat.metric].add_sample(f"rljob_{stat.metric}", self._labels | own, value)
        yield from families.values()
        name = "step_duration_seconds"
        histogram = HistogramMetricFamily(f"rljob_{name}", RUN_METRICS[name][2], labels=list(self._labels))
        bounds = [str(float(bound)).replace("inf", "+Inf") for bound in STEP_BUCKETS]
        histogram.add_metric(list(self._labels.values()), list(zip(bounds, counts, strict=True)), total)
        yield histogram

    def render(self) -> bytes:
        return generate_latest(self)

    def _keep(self, which: str, values: Mapping[str, float]) -> None:
        kept = {key: value for key, value in values.items() if self._admits(key)}
        self._latest[which] = kept
        self._unexported[which] = len(values) - len(kept)
        if len(kept) < len(values) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Prometheus gets the first %d keys of your own and the first %d reward parts. Others, such as %r, "
                "are in metrics.jsonl only. Keep ids and other changing text out of names.",
                *(MOST_NAMES["key"], MOST_NAMES["part"], next(key for key in values if key not in kept)),
            )

    def _admits(self, key: str) -> bool:
        """A name keeps its place for good, or a stream of new names would be a stream of new series."""
        if not (found := look_up(key)):
            return False
        for label in self._names.keys() & found[1].keys():
            names = self._names[label]
            name = found[1][label]
            if name not in names and (len(names) >= MOST_NAMES[label] or not name.isprintable()):
                return False
            names.add(name)
        return True


def _gains(values: Mapping[str, float], outcomes: Sequence[str]) -> dict[tuple[str, ...], float]:
    """What a step adds to each counter."""
    return {
        ("generated_tokens_total",): values.get("tokens/generated", 0),
        ("generated_episodes_total",): values.get("episodes", 0),
        ("failed_reward_calls_total",): sum(_under("reward_errors/", values).values()),
        ("skipped_steps_total",): values.get("steps/skipped", 0),
        **{
            ("settled_prompts_total", each): outcomes.count(each) for each in ("trained", "filtered", "failed", "stale")
        },
        **{("idle_seconds_total", role): values.get(f"time/{role}_idle", 0) for role in ("consumer", "producer")},
        **{("accelerator_seconds_total", role): used for role, used in _under("accelerator_seconds/", values).items()},
    }


def _under(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
