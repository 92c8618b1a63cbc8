"""The tables of `docs/metrics.md`."""

from collections.abc import Sequence

from rljob.stats.catalogue import SECTIONS
from rljob.stats.prometheus import MOST_NAMES, RUN_METRICS
from rljob_operator.metrics import JOB_METRICS, Metrics

_INTRODUCTION = f"""# Metrics

Each step adds a line to `metrics.jsonl`, and each key of the latest line is a Prometheus gauge. A `*` stands for `avg`,
`min` and `max`. A stat that does not apply to a job or a step is left out, and one that is not finite is `null`.

The driver serves `/metrics`, `/status` (its progress as JSON) and `/ready` (200 once the preflight has passed) on port
8090 of its pod, and on loopback with `rljob run --metrics-port N`. Its metrics have the labels `namespace` and `rljob`.
Steps and pods are never labels. Prometheus gets the first {MOST_NAMES["key"]} of [your own keys](tracking.md) and the \
first {MOST_NAMES["part"]} reward parts.
"""
_EVALUATION = (
    "Every stat under [Episodes](#episodes) comes again as `eval/{set}/KEY` in the line of the step that was\n"
    "evaluated, and as `rljob_eval_…{set}`. There is also:\n"
)


def metric_reference() -> str:
    lines = [_INTRODUCTION]
    for title, stats in SECTIONS.items():
        lines += [f"## {title}\n", *([_EVALUATION] if title == "Evaluation" else [])]
        lines += ["| Key | Metric | Unit | Meaning |", "|---|---|---|---|"]
        for stat in stats:
            metric = _series(f"rljob_{stat.metric}{'_*' if stat.key.endswith('*') else ''}", stat.labels)
            lines.append(f"| `{stat.key}` | {metric} | {stat.unit} | {stat.meaning} |")
        lines.append("")
    of_the_run = [(f"rljob_{name}", *rest) for name, rest in RUN_METRICS.items()]
    for title, metrics in (("The whole run", of_the_run), ("The operator", _operator_metrics())):
        lines += [f"## {title}\n", "| Metric | Type | Meaning |", "|---|---|---|"]
        lines += [f"| {_series(name, labels)} | {kind} | {meaning} |" for name, kind, labels, meaning in metrics]
        lines.append("")
    return "\n".join(lines)


def _series(name: str, labels: Sequence[str]) -> str:
    return f"`{name}{{{', '.join(labels)}}}`" if labels else f"`{name}`"


def _operator_metrics() -> list[tuple[str, str, tuple[str, ...], str]]:
    """The name, type, labels and meaning of each of the operator's metrics."""
    rows = []
    for family in Metrics().registry.collect():
        name = family.name + "_total" * (family.type == "counter")
        if (short := name.removeprefix("rljob_")) != name:
            labels = JOB_METRICS[short][0] if short in JOB_METRICS else tuple(family.samples[0].labels.keys() - {"le"})
            rows.append((name, family.type, labels, family.documentation))
    return rows
