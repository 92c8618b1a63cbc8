"""The chart's Grafana dashboards. `hack/generate.py` writes them."""

import json
import re
from itertools import count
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
Rows = dict[str, list[Panel]]  # by title
TITLES = {"learning": "Learning", "throughput": "Throughput and bottlenecks", "fleet": "Fleet", "operator": "Operator"}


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
    """A row for each set of labels. Of a query whose name is empty, only the labels are shown."""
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


def job_listing(
    title: str, columns: dict[str, str], units: dict[str, str] | None = None, span: int = 24
) -> table.Panel:
    """A listing in which a job's name leads to that job's dashboards."""
    job = "var-namespace=${__data.fields.namespace:percentencode}&var-rljob=${__data.fields.rljob:percentencode}"
    links = [
        {"title": TITLES[name], "url": f"/d/rljob-{name}?{job}&${{datasource:queryparam}}&${{__url_time_range}}"}
        for name in ("learning", "throughput", "fleet")
    ]
    panel = listing(title, columns, units, span)
    return panel.override_by_name("rljob", [model.DynamicConfigValue(id_val="links", value=links)])


def marks(title: str, metric: str, color: str) -> dashboard.AnnotationQuery:
    """A line across every graph for each time that a chosen job's count has changed."""
    changes = f"sum by (namespace, rljob) (changes(rljob_job_{metric}{{{CHOSEN}}}[$__rate_interval])) > 0"
    query = dashboard.AnnotationQuery().name(title).datasource(SOURCE).icon_color(color).expr(changes)
    return query.title_format(title).text_format("{{namespace}}/{{rljob}}")


def board(name: str, metric: str, rows: Rows) -> dashboard.Dashboard:
    """The namespaces and jobs to choose from are those that have the metric. The operator's has no jobs."""
    built = (
        dashboard.Dashboard(f"rljob / {TITLES[name]}")
        .uid(f"rljob-{name}")
        .tags(["rljob"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for other in (each for each in TITLES if each != name):
        link = dashboard.DashboardLink(TITLES[other]).type(model.DashboardLinkType.LINK).url(f"/d/rljob-{other}")
        # The operator's namespace is no job's.
        built.link(link.include_vars("operator" not in (name, other)).keep_time(True).placement(None))
    variables = [("namespace", "Namespace", metric)]
    if name != "operator":
        variables.append(("rljob", "Job", metric + '{namespace=~"$namespace"}'))
        built.annotation(marks("Restart", "restarts", "red")).annotation(marks("Recovery", "recoveries", "orange"))
    for label, words, series in variables:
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
    ids = count(1)
    for title, panels in rows.items():
        built.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)).datasource(SOURCE))
    return built


def learning() -> Rows:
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
    jobs: list[Panel] = [
        job_listing("Jobs", latest, {"Accuracy": SHARE, "Time left": "s"}, span=16),
        job_listing("Warnings", {"": warnings}, span=8).no_value("None").description("kubectl describe has remedies."),
    ]
    rewards: list[Panel] = [
        graph("Reward", of_jobs("reward_avg"), "The mean of a step's episodes, before filtering."),
        graph("Evaluation reward", evaluated, "The latest, without its failed prompts, and its standard error."),
        graph("Failed evaluation prompts", of_jobs("eval_groups_failed", "set"), "The reward leaves these out."),
        graph("Step", of_jobs("step"), "To read the other panels by. rljob report plots runs against the step."),
        graph("Reward by part", of_jobs("reward_part_avg", "part"), "Before weighting."),
        graph("Reward by source", of_jobs("source_reward_avg", "source"), "For jobs with several sources."),
    ]
    updates: list[Panel] = [
        graph("Groups in a step", groups, "A group with no advantage is trained on, but teaches nothing."),
        graph("Entropy", of_jobs("entropy_avg"), "Near 0 the model has stopped exploring."),
        graph("Gradient norm", of_jobs("grad_norm"), "Before clipping. Spikes often come before a collapse."),
        graph("Log-probability gap", of_jobs("logprob_gap_avg"), "Between engine and trainer. It should stay flat."),
        graph("KL from the reference", of_jobs("kl_avg"), "For algorithms with a KL term."),
        graph("Clipped tokens", of_jobs("clip_fraction"), "Tokens at which the loss's clip acted.", SHARE),
        graph("Loss", of_jobs("loss"), "Near 0 is normal, as advantages sum to 0.").span(24),
    ]
    episodes: list[Panel] = [
        graph("Length", {end: of_jobs(f"length_{end}") for end in ("avg", "max")}, "An episode's sampled tokens."),
        graph("Why episodes stop", f"{of_jobs('stop_ratio', 'reason')} > 0", "The share of a step's episodes.", SHARE),
        graph("Turns and tool calls", agents, "The mean of an agent's episodes."),
        graph("Your own stats", of_jobs("user_stat", "key"), "What your code records with rljob.stats.").span(24),
    ]
    return {"Jobs": jobs, "Rewards": rewards, "Updates": updates, "Episodes": episodes}


def throughput() -> Rows:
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
    jobs = job_listing("What each job waits for", latest, units).description("kubectl describe has the remedies.")
    time: list[Panel] = [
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
    ]
    resources: list[Panel] = [
        graph("Arithmetic while training", arithmetic, "Beside the accelerators' peak, where known.", "flops").min(0),
        graph("Peak memory", memory, "A rank's is on its accelerator, if it has one.", "bytes").min(0),
        graph("Size of a weight update", of_jobs("weights_bytes"), "A snapshot or a difference.", "bytes").min(0),
        graph("Producers", of_jobs("producers"), "Engines that are up.").min(0),
        graph("Staleness", {end: of_jobs(f"staleness_{end}") for end in ("avg", "max")}, "In versions.").min(0),
        graph("Tries at groups", tries, "Groups made, and tries that failed, in a second."),
    ]
    return {"Jobs": [jobs], "Time": time, "Resources": resources}


def gained(account: str, labels: str, window: str) -> str:
    """The accelerator-seconds that the chosen jobs have added to an account, deleted jobs among them."""
    return f"sum by ({labels}) (increase(rljob_job_{account}_accelerator_seconds_total{{{CHOSEN}}}[{window}]))"


def kept_share(labels: str, window: str) -> str:
    # Steps count once they are saved, so a window may get some from before its start.
    return f"clamp_max({gained('kept', labels, window)} / ({gained('timed', labels, window)} > 0), 1)"


def accounting() -> list[Panel]:
    keys = "namespace, pool, queue"
    totals = {"Accelerator-hours": f"{gained('held', keys, '$__range')} / 3600", "Kept": kept_share(keys, "$__range")}
    held = "The mean over an hour, in pods that have a node."
    kept = "Of what was held in three hours, the share in steps that were saved."
    return [
        listing("Held in this period", totals, {"Kept": SHARE}).description("With jobs that have been deleted since."),
        *(
            graph(f"Accelerators by {label}", f"{gained('held', label, '1h')} / 3600", held).min(0)
            for label in keys.split(", ")
        ),
        *(graph(f"Kept by {label}", kept_share(label, "3h"), kept, SHARE).min(0).max(1) for label in keys.split(", ")),
    ]


def fleet() -> Rows:
    def in_phases(*phases: str) -> str:
        return f'count(rljob_job_phase{{{CHOSEN}, phase=~"{"|".join(phases)}"}}) or vector(0)'

    def in_an_hour(metric: str) -> str:
        return f"sum by (namespace, rljob) (increase(rljob_job_{metric}{{{CHOSEN}}}[1h])) > 0"

    accelerators = of_jobs("job_accelerators", "role")
    hours = f"sum by (namespace, rljob) (rljob_job_held_accelerator_seconds_total{{{CHOSEN}}}) / 3600"
    usage = {"Accelerator-hours": hours, "Kept": of_jobs("job_kept_ratio")}
    live = f'max by (namespace, rljob, phase, reason) (rljob_job_phase{{{CHOSEN}, phase!~"Complete|Failed"}})'
    unfinished = {
        "Accelerators": f"sum by (namespace, rljob) ({accelerators})",
        **usage,
        "Restarts": of_jobs("job_restarts"),
        "Recoveries": of_jobs("job_recoveries"),
        "Step": of_jobs("step"),
        "Reward": of_jobs("reward_avg"),
        "Time left": of_jobs("remaining_seconds"),
    }
    unfinished = {name: f"{query} and on (namespace, rljob) {live}" for name, query in unfinished.items()}
    ended = of_jobs("finished_timestamp_seconds", "phase")
    finished = {
        "Step": of_jobs("finished_step", "phase"),
        "Reward": of_jobs("finished_reward", "phase"),
        "Tokens a second": of_jobs("finished_tokens_per_second", "phase"),
        **{name: f"{query} and on (namespace, rljob) {ended}" for name, query in usage.items()},
        "Took": of_jobs("finished_active_seconds", "phase"),
        "Ended": f"1000 * {ended}",
    }
    now: list[Panel] = [
        number("Running", in_phases("Running")),
        number("Queued", in_phases("Queued")),
        number("Starting", in_phases("Pending", "Checking", "Starting", "Restarting", "Recovering")),
        number("Failed", in_phases("Failed"), alarming=True),
        number("With warnings", f"count({of_jobs('warning')} == 1) or vector(0)", alarming=True),
        number("Accelerators", f"sum({accelerators}) or vector(0)"),
    ]
    jobs: list[Panel] = [
        job_listing("Unfinished jobs", {"": live} | unfinished, {"Time left": "s", "Kept": SHARE}),
        job_listing("Finished jobs", finished, {"Took": "s", "Ended": "dateTimeFromNow", "Kept": SHARE}),
        graph("Jobs by phase", f"count by (phase) (rljob_job_phase{{{CHOSEN}}})", "Jobs and profiles.").min(0),
        graph("Restarts in an hour", in_an_hour("restarts"), "Of the driver and all else.").min(0).no_value("None"),
        graph("Recoveries in an hour", in_an_hour("recoveries"), "Of the trainers alone.").min(0).no_value("None"),
    ]
    return {"Now": now, "Accelerator time": accounting(), "Jobs": jobs}


def operator() -> Rows:
    own = '{namespace=~"$namespace"}'

    def quantiles(histogram: str, window: str) -> dict[str, str]:
        buckets = f"sum by (le) (rate(rljob_operator_{histogram}_seconds_bucket{own}[{window}]))"
        return {name: f"histogram_quantile({share}, {buckets})" for name, share in (("median", 0.5), ("95%", 0.95))}

    def by_cause(metric: str) -> str:
        return f"sum by (cause) (increase(rljob_operator_{metric}_total{own}[1h])) > 0"

    passes = {
        "passes": f"sum(rate(rljob_operator_reconcile_seconds_count{own}[$__rate_interval]))",
        "errors": f"sum(rate(rljob_operator_reconcile_errors_total{own}[$__rate_interval]))",
    }
    jobs: list[Panel] = [
        graph("Restarts in an hour", by_cause("restarts"), "By cause.").min(0).no_value("None"),
        graph("Recoveries in an hour", by_cause("recoveries"), "By cause.").min(0).no_value("None"),
        graph("Time to start", quantiles("start", "6h"), "Over six hours, with time in a queue.", "s"),
    ]
    load = [
        graph("Leader", f"max by (pod) (rljob_operator_leader{own})", "1 for the replica that acts."),
        graph("Passes", passes, "In a second. A pass that fails is tried again."),
        graph("Time of a pass", quantiles("reconcile", "$__rate_interval"), "Over one job.", "s"),
        graph("Jobs that wait for a pass", {"jobs": f"sum(rljob_operator_waiting_jobs{own})"}, "It should be near 0."),
    ]
    return {"All its jobs": jobs, "Its load": [panel.span(6) for panel in load]}


def dashboard_files() -> dict[Path, str]:
    boards = [
        board("learning", "rljob_step", learning()),
        board("throughput", "rljob_step", throughput()),
        board("fleet", "rljob_job_phase", fleet()),
        board("operator", "rljob_operator_leader", operator()),
    ]
    built = [each.build() for each in boards]
    return {FOLDER / f"{each.uid}.json": json.dumps(each, cls=JSONEncoder, indent=1) + "\n" for each in built}
