"""A sweep, as a terminal shows it."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rljob.profiler.gauge import gib
from rljob.profiler.preflight import SweepPlan
from rljob.profiler.recommend import Advice
from rljob.profiler.setups import Line, Workload
from rljob_api.recommendation import Allocation, Layout, Recommendation

_RANKS_SHOWN = 10
_UNBOUNDED = 1000  # columns, so that a log or a pipe gets whole lines


def left_out_lines(plan: SweepPlan) -> Iterator[str]:
    reasons = ((f"{setup.phase} {setup.workload.model}, {setup.layout}", reason) for setup, reason in plan.left_out)
    return (f"Left out: {what}. {reason}" for what, reason in dict.fromkeys(reasons))


def print_tables(plan: SweepPlan, results: Sequence[Line], advice: Advice) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    varied = [key for key in Workload._fields[:3] if len({line[key] for line in results} - {None}) > 1]
    headings = ["phase", *varied, "prompts", "micro-batch", "layout", "tokens/s", "seconds", "peak"]
    console.print(_table(headings, [_result_row(line, varied) for line in results]))
    best = advice.recommendation
    if not best:
        return
    workload = plan.recommended_for
    rows = [_ranked_row(*each) for each in enumerate(advice.ranking[workload][:_RANKS_SHOWN], 1)]
    manner = "overlapped" if best.overlapped else "synchronous"
    console.print(Text(f"\n{', '.join(map(str, workload))} prompts a step, {manner}:"))
    console.print(_table(["rank", "producers", "consumers", "micro-batch", "step"], rows))
    console.print(Text(f"\nThe first, as an RLJob: {best.manifest_path}"), soft_wrap=True)


def _result_row(line: Line, varied: list[str]) -> list[object]:
    setup = [line[key] for key in ("phase", *varied, "prompts_per_step", "max_tokens_per_microbatch")]
    if "error" in line:
        return [*setup, Layout(**line["layout"]), line["failure"].replace("_", " ")]
    seconds = f"{line['seconds']:.3g} +- {line['seconds_std']:.2g}"
    figures = [f"{line['tokens_per_second']:,.0f}", seconds, gib(line["peak_memory_bytes"])]
    return [*setup, Layout(**line["layout"]), *figures]


def _ranked_row(place: int, choice: Recommendation) -> list[object]:
    step = f"{choice.step_seconds:.3g} s" + " (extrapolated)" * choice.extrapolated
    return [place, _role(choice.producers), _role(choice.consumers), choice.max_tokens_per_microbatch, step]


def _role(role: Allocation) -> str:
    pods = f"{role.replicas} x {role.gpus} GPUs, " if role.gpus else ""
    return f"{pods}{role.layout}, {role.seconds:.3g} s"


def _table(headings: list[str], rows: list[list[object]]) -> Table:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    return table
