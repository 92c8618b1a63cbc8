"""What the page shows of a sweep's folder."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rljob.storage import Folder, read_lines
from rljob_api.recommendation import Layout, Recommendation

MAX_RANKS = 10  # of one workload

Row = dict[str, Any]


@dataclass(frozen=True)
class SweepView:
    """A sweep as the page shows it."""

    name: str
    folder: Folder
    progress: str
    recommendation: Recommendation | None
    no_recommendation: str
    rankings: dict[str, list[Recommendation]]  # by workload, fastest first
    measured: dict[str, list[Row]]  # by phase, fastest first
    unmeasured: list[Row]  # with `outcome` and `why`


def read_sweep(name: str, folder: Folder, record: Row) -> SweepView:
    setups = {setup["id"] for setup in read_lines(folder, "setups.jsonl")}
    results = [_named(result) for result in read_lines(folder, "results.jsonl")]
    rankings: dict[str, list[Recommendation]] = defaultdict(list)
    measured: dict[str, list[Row]] = defaultdict(list)
    for row in record["ranking"]:
        if row["rank"] <= MAX_RANKS:
            rankings[_workload(row)].append(Recommendation.model_validate(row))
    for result in sorted(results, key=lambda result: -result.get("tokens_per_second", 0)):
        if "error" not in result:
            measured[result["phase"]].append(result)
    failed = [
        row | {"outcome": row["failure"].replace("_", " "), "why": row["error"]} for row in results if "error" in row
    ]
    left_out = [_named(row) | {"outcome": "left out", "why": row["reason"]} for row in record["left_out"]]
    state = "Finished" if record["finished"] else "Unfinished"
    return SweepView(
        name,
        folder,
        f"{state}: {len(results) - len(failed)} of {len(setups)} setups measured",
        Recommendation.model_validate(record["recommendation"]) if record["recommendation"] else None,
        record["no_recommendation"] or "The sweep has not finished.",
        dict(rankings),
        dict(sorted(measured.items())),
        failed + left_out,
    )


def _named(setup: Row) -> Row:
    return setup | {"workload": _workload(setup), "layout": Layout.model_validate(setup["layout"])}


def _workload(row: Row) -> str:
    labels = [row["model"], row["dataset"], row["algorithm"], f"{row['prompts_per_step']} prompts a step"]
    return " · ".join(filter(None, labels))
