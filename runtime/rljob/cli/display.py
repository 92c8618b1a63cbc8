"""The live progress line and the closing summary."""

import json
import math
import sys
from datetime import timedelta
from functools import partial

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rljob.cli.records import uncopied
from rljob.driver.changes import breaks
from rljob.driver.checkpoints import whole_steps
from rljob.driver.keep_best import ranked_steps
from rljob.driver.metrics import METRICS
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor, headline
from rljob.stats.catalogue import error_key, set_scores
from rljob.stats.diagnosis import Line, diagnose
from rljob_api.driver import Diagnosis


def live_progress(monitor: Monitor) -> Live:
    """A context in which a line is shown below the log, on a terminal only."""
    console = Console(file=uncopied(sys.stderr), highlight=False)
    line = partial(_progress_line, monitor, Spinner("dots"))
    return Live(console=console, transient=True, auto_refresh=console.is_terminal, get_renderable=line)


def _progress_line(monitor: Monitor, spinner: Spinner) -> RenderableType:
    progress = monitor.progress
    facts = [f"{progress.step}/{progress.total_steps or '?'}"]
    if progress.reward is not None:
        facts += [f"reward {progress.reward:.3f}", f"{progress.tokens_per_second:,.0f} tokens/s"]
    if progress.remaining_seconds:
        facts.append(f"{timedelta(seconds=progress.remaining_seconds)} left")
    line = Table.grid(padding=(0, 1))
    bar = ProgressBar(progress.total_steps or 1, progress.step, width=20)
    line.add_row(spinner, Text(progress.stage, style="bold"), bar, Text("  ".join(facts)))
    # Only the findings: the log has their remedies.
    found = progress.diagnosis or Diagnosis()
    findings = [(f"Bottleneck - {found.bottleneck.headline}", "dim")] if found.bottleneck else []
    findings += [(warning.headline, "yellow") for warning in found.warnings]
    notes = (Text(f"  {text}", style, no_wrap=True, overflow="ellipsis") for text, style in findings)
    return Group(line, *notes)


def summary(name: str, run: RunFolder) -> str:
    """The closing summary of the whole run, whatever attempts it took."""
    lines = [json.loads(line) for line in run.root.read(METRICS).splitlines()]
    steps = [line for line in lines if line["step"]]
    seconds, tokens = (sum(line.get(key, 0) for line in steps) for key in ("time/step", "tokens/generated"))
    label, key = headline(run.spec)
    curve = [line[key] for line in steps if line.get(key) is not None] or [math.nan]
    rows = {label: f"{curve[0]:.3f} -> {curve[-1]:.3f}"}
    for set_name, scores in set_scores(lines, run.spec.evaluation.samples_per_prompt if run.spec else 1).items():
        rows[f"reward on {set_name}"] = f"{scores[0]} -> {scores[-1]}" if len(scores) > 1 else str(scores[0])
    if failed := sum(line.get("groups/failed") or 0 for line in steps):
        rows["given up"] = f"{failed:,.0f} training prompts, which failed at every try"
    if tokens:
        rows["generated"] = f"{tokens:,.0f} tokens, {tokens / seconds:,.0f} a second"
    if held := sum(value for line in steps for key, value in line.items() if key.startswith("accelerator_seconds/")):
        rows["accelerator-hours"] = f"{held / 3600:,.2f}"
    found = diagnose(steps, run.spec)
    rows["bottleneck"] = found.bottleneck.text if found.bottleneck else ""
    if parent := (run.record or {}).get("parent"):
        rows["forked from"] = f"step {parent['step']} of {parent['folder']}"
    if best := run.spec and run.spec.checkpoint.keep_best:
        ranked = list(ranked_steps(best, lines, whole_steps(run.root, run.damaged)).items())[: best.count]
        kept = ", ".join(f"step {step} ({_with_error(lines, step, best.metric)})" for step, _ in ranked)
        rows["best checkpoints"] = f"{kept}, by {best.metric}" if kept else f"none, as no saved step has {best.metric}"
    rows["model"] = str(run.root / "model")
    width = max(map(len, rows))
    heading = f"{name}: {len(steps)} steps in {timedelta(seconds=round(seconds))}"
    warnings = breaks(run.record or {}) + [warning.text for warning in found.warnings]
    table = [*rows.items(), *(("warning", text) for text in warnings)]
    return "\n".join([heading, *(f"  {label:{width}}  {value}" for label, value in table)])


def _with_error(lines: list[Line], step: int, key: str) -> str:
    line = next(line for line in lines if line["step"] == step)
    error = line.get(error_key(key))
    return f"{line[key]:.4g}" if error is None else f"{line[key]:.3f} ± {error:.3f}"
