"""The chart's Grafana dashboards. `hack/generate.py` writes them."""

import json
import re
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).resolve().parent.parent / "charts/rljob/files/dashboards"
SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
CHOSEN = 'namespace=~"$namespace", rljob=~"$rljob"'
SHARE = "percentunit"
Panel = timeseries.Panel | stat.Panel | table.Panel


def of_jobs(metric: str, *labels: str) -> str:
    """One series for each chosen job and each value of the labels, however many pods have served it."""
    return f"max by ({', '.join(('namespace', 'rljob', *labels))}) (rljob_{metric}{{{CHOSEN}}})"


def legend_of(expression: str, name: str) -> str:
    labels = match[1].split(", ") if (match := re.search(r"by \((.+?)\)", expression)) else []
    parts = [f"{{{{{label}}}}}" for label in labels if label != "le"]
    return " ".join(filter(None, [*parts, name])).replace("{{namespace}} {{rljob}}", "{{namespace}}/{{rljob}}")


def queries(expressions: dict[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery()
        .datasource(SOURCE)
        .ref_id(letter)
        .expr(expression)
        .legend_format(legend_of(expression, name))
        for letter, (name, expression) in zip(ascii_uppercase, expressions.items(), strict=False)
    ]


def graph(title: str, lines: str | dict[str, str], description: str, unit: str = "none") -> timeseries.Panel:
    """`lines` is a query, or queries by name."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .targets([query.range() for query in queries(lines if isinstance(lines, dict) else {"": lines})])
        .unit(unit)
        .line_width(2)
        .line_interpolation(kinds.LineInterpolation.STEP_AFTER)
        .legend(legend.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING))
        .span(8)
        .height(8)
    )


def number(title: str, expression: str, alarming: bool = False) -> stat.Panel:
    """An alarming number is red unless it is 0."""
    steps = [model.Threshold(value=None, color="text"), *[model.Threshold(value=1, color="red")] * alarming]
    return (
        stat.Panel()
        .title(title)
        .targets([query.instant() for query in queries({title: expression})])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .decimals(0)
        .span(4)
        .height(4)
    )


def listing(title: str, columns: dict[str, str], units: dict[str, str] | None = None, span: int = 24) -> table.Panel:
    """A row for each job. Of a query whose name is empty, only the labels are shown."""
    # Grafana numbers the value columns only where there are several.
    fields = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if len(columns) > 1 else ["Value"]
    names = dict(zip(fields, columns, strict=True))
    options = {
        "excludeByName": {"Time": True} | {field: True for field, name in names.items() if not name},
        "renameByName": {field: name for field, name in names.items() if name},
    }
    panel = (
        table.Panel()
        .title(title)
        .targets([query.instant().format(PromQueryFormat.TABLE) for query in queries(columns)])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=options))
        .filterable(True)
        .span(span)
        .height(7)
    )
    for name, unit in (units or {}).items():
        panel.override_by_name(name, [model.DynamicConfigValue(id_val="unit", value=unit)])
    return panel


def board(name: str, title: str, metric: str, panels: list[Panel]) -> dashboard.Dashboard:
    """The namespaces and jobs to choose from are those that have the metric."""
    link = dashboard.DashboardLink("rljob").type(model.DashboardLinkType.DASHBOARDS).tags(["rljob"])
    built = (
        dashboard.Dashboard(f"rljob / {title}")
        .uid(f"rljob-{name}")
        .tags(["rljob"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(link.include_vars(True).keep_time(True).placement(None))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for label, words, series in (
        ("namespace", "Namespace", metric),
        ("rljob", "Job", metric + '{namespace=~"$namespace"}'),
    ):
        built.with_variable(
            dashboard.QueryVariable(label)
            .label(words)
            .datasource(SOURCE)
            .query(f"label_values({series}, {label})")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".*")
            .current(model.VariableOption(text="All", value="$__all"))
        )
    for index, panel in enumerate(panels, 1):
        built.with_panel(panel.id(index).datasource(SOURCE))
    return built


def learning() -> list[Panel]:
    latest = {
        "Step": of_jobs("step"),
        "Of": of_jobs("total_steps"),
        "Reward": of_jobs("reward_avg"),
        "Accuracy": of_jobs("accuracy_ratio"),
        "Warnings": f"sum by (namespace, rljob) ({of_jobs('warning', 'check')})",
        "Time left": of_jobs("remaining_seconds"),
    }
    groups = {outcome: of_jobs(f"groups_{outcome}") for outcome in ("trained", "no_advantage", "filtered", "failed")}
    evaluated = {"": of_jobs("eval_reward_avg", "set"), "standard error": of_jobs("eval_reward_stderr", "set")}
    agents = {name: of_jobs(f"{name}_avg") for name in ("turns", "tool_calls", "tool_errors")}
    warnings = f"{of_jobs('warning', 'check')} == 1"
    return [
        listing("Jobs", latest, {"Accuracy": SHARE, "Time left": "s"}, span=16),
        listing("Warnings", {"": warnings}, span=8).no_value("None").description("kubectl describe has the remedies."),
        graph("Reward", of_jobs("reward_avg"), "The mean of a step's episodes, before filtering."),
        graph("Evaluation reward", evaluated, "The latest, without its failed prompts, and its standard error."),
        graph("Failed evaluation prompts", of_jobs("eval_groups_failed", "set"), "The reward leaves these out."),
        graph("Step", of_jobs("step"), "To read the other panels by. rljob report plots runs against the step."),
        graph("Reward by part", of_jobs("reward_part_avg", "part"), "Before weighting."),
        graph("Reward by source", of_jobs("source_reward_avg", "source"), "For jobs with several sources."),
        graph("Groups in a step", groups, "A group with no advantage is trained on, but teaches nothing."),
        graph("Entropy", of_jobs("entropy_avg"), "Near 0 the model has stopped exploring."),
        graph("Gradient norm", of_jobs("grad_norm"), "Before clipping. Spikes often come before a collapse."),
        graph("Log-probability gap", of_jobs("logprob_gap_avg"), "Between engine and trainer. It should stay flat."),
        graph("KL from the reference", of_jobs("kl_avg"), "For algorithms with a KL term."),
        graph("Clipped tokens", of_jobs("clip_fraction"), "Tokens at which the loss's clip acted.", SHARE),
        graph("Loss", of_jobs("loss"), "Near 0 is normal, as advantages sum to 0."),
        graph("Length", {end: of_jobs(f"length_{end}") for end in ("avg", "max")}, "An episode's sampled tokens."),
        graph("Why episodes stop", f"{of_jobs('stop_ratio', 'reason')} > 0", "The share of a step's episodes.", SHARE),
        graph("Turns and tool calls", agents, "The mean of an agent's episodes."),
        graph("Your own stats", of_jobs("user_stat", "key"), "What your code records with rljob.stats.").span(24),
    ]


def throughput() -> list[Panel]:
    def times(*phases: str) -> dict[str, str]:
        return {phase: of_jobs(f"time_{phase}_seconds") for phase in phases}

    def idle(role: str) -> str:
        return f'max by (namespace, rljob) (rljob_idle_ratio{{{CHOSEN}, role="{role}"}})'

    latest = {
        "": f"{of_jobs('bottleneck', 'cause')} == 1",
        "Step time": of_jobs("time_step_seconds"),
        "Tokens a second": of_jobs("generated_tokens_per_second"),
        "Consumers idle": idle("consumer"),
        "Producers idle": idle("producer"),
        "Since a checkpoint": f"time() - {of_jobs('checkpoint_timestamp_seconds')}",
    }
    units = {"Step time": "s", "Consumers idle": SHARE, "Producers idle": SHARE, "Since a checkpoint": "s"}
    tokens = {side: of_jobs(f"{side}_tokens_per_second") for side in ("generated", "packed")}
    reached = f"{of_jobs('flops_step')} / {of_jobs('time_train_seconds')}"
    peak = f'label_replace({of_jobs("flops_peak")}, "limit", "peak", "", "")'
    arithmetic = f"max by (namespace, rljob, limit) ({reached} or {peak})"
    memory = of_jobs("peak_memory_bytes", "role")
    tries = f"sum by (namespace, rljob, outcome) (rate(rljob_tries_total{{{CHOSEN}}}[$__rate_interval]))"
    return [
        listing("What each job waits for", latest, units).description("kubectl describe has the remedies."),
        graph("Idle share", of_jobs("idle_ratio", "role"), "The side that is less idle sets the pace.", SHARE)
        .min(0)
        .max(1),
        graph(
            "Time of a step",
            times("step", "train", "consumer_idle", "publish_wait", "handover"),
            "As the driver sees it.",
            "s",
        ).min(0),
        graph("Tokens a second", tokens, "Generated: over the whole step. Packed: while training.", "short").min(0),
        graph("An episode's waits", times("generate", "tools", "score"), "For the engine, tools and rewards.", "s"),
        graph("A rank's training", times("inference", "backward", "optimizer"), "Its phases in a step.", "s"),
        graph("Weights and checkpoints", times("publish", "load", "checkpoint"), "Publishing overlaps a step.", "s"),
        graph("Arithmetic while training", arithmetic, "Beside the accelerators' peak, where known.", "flops").min(0),
        graph("Peak memory", memory, "A rank's is on its accelerator, if it has one.", "bytes").min(0),
        graph("Size of a weight update", of_jobs("weights_bytes"), "A snapshot or a difference.", "bytes").min(0),
        graph("Producers", of_jobs("producers"), "Engines that are up.").min(0),
        graph("Staleness", {end: of_jobs(f"staleness_{end}") for end in ("avg", "max")}, "In versions.").min(0),
        graph("Tries at groups", tries, "Groups made, and tries that failed, in a second."),
    ]


def fleet() -> list[Panel]:
    def in_phases(*phases: str) -> str:
        return f'count(rljob_job_phase{{{CHOSEN}, phase=~"{"|".join(phases)}"}}) or vector(0)'

    def quantiles(histogram: str, window: str) -> dict[str, str]:
        buckets = f"sum by (le) (rate(rljob_operator_{histogram}_seconds_bucket[{window}]))"
        return {name: f"histogram_quantile({share}, {buckets})" for name, share in (("median", 0.5), ("95%", 0.95))}

    accelerators = of_jobs("job_accelerators", "role")
    live = f'max by (namespace, rljob, phase, reason) (rljob_job_phase{{{CHOSEN}, phase!~"Complete|Failed"}})'
    unfinished = {
        "Accelerators": f"sum by (namespace, rljob) ({accelerators})",
        "Restarts": of_jobs("job_restarts"),
        "Step": of_jobs("step"),
        "Reward": of_jobs("reward_avg"),
        "Time left": of_jobs("remaining_seconds"),
    }
    unfinished = {name: f"{query} and on (namespace, rljob) {live}" for name, query in unfinished.items()}
    finished = {
        "Step": of_jobs("finished_step", "phase"),
        "Reward": of_jobs("finished_reward", "phase"),
        "Tokens a second": of_jobs("finished_tokens_per_second", "phase"),
        "Took": of_jobs("finished_active_seconds", "phase"),
        "Ended": f"1000 * {of_jobs('finished_timestamp_seconds', 'phase')}",
    }
    passes = {
        "passes": "sum(rate(rljob_operator_reconcile_seconds_count[$__rate_interval]))",
        "errors": "sum(rate(rljob_operator_reconcile_errors_total[$__rate_interval]))",
    }
    restarts = "sum by (cause) (increase(rljob_operator_restarts_total[1h])) > 0"
    return [
        number("Running", in_phases("Running")),
        number("Queued", in_phases("Queued")),
        number("Starting", in_phases("Pending", "Checking", "Starting", "Restarting")),
        number("Failed", in_phases("Failed"), alarming=True),
        number("With warnings", f"sum({of_jobs('warning')}) or vector(0)", alarming=True),
        number("Accelerators", f"sum({accelerators}) or vector(0)"),
        listing("Unfinished jobs", {"": live} | unfinished, {"Time left": "s"}),
        listing("Finished jobs", finished, {"Took": "s", "Ended": "dateTimeFromNow"}),
        graph("Jobs by phase", "sum by (kind, phase) (rljob_operator_jobs) > 0", "In all namespaces.").min(0),
        graph("Accelerators", f"sum by (namespace) ({accelerators})", "In pods that have a node.").min(0),
        graph("Restarts in an hour", restarts, "By cause, in all namespaces.").min(0).no_value("None"),
        graph("Time to start", quantiles("start", "6h"), "Over six hours, with time in a queue.", "s").span(6),
        graph("The operator's passes", passes, "In a second. A pass that fails is tried again.").span(6),
        graph("Time of a pass", quantiles("reconcile", "$__rate_interval"), "Over one job.", "s").span(6),
        graph("Jobs that wait for a pass", {"jobs": "sum(rljob_operator_waiting_jobs)"}, "It should be near 0.").span(
            6
        ),
    ]


def dashboard_files() -> dict[Path, str]:
    boards = [
        board("learning", "Learning", "rljob_step", learning()),
        board("throughput", "Throughput and bottlenecks", "rljob_step", throughput()),
        board("fleet", "Fleet", "rljob_job_phase", fleet()),
    ]
    built = [each.build() for each in boards]
    return {FOLDER / f"{each.uid}.json": json.dumps(each, cls=JSONEncoder, indent=1) + "\n" for each in built}
