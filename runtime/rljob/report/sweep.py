"""What the page shows of a sweep's folder."""

import json
from collections import defaultdict
from typing import Any

from rljob.storage import Folder, check_version, read_lines
from rljob_api.recommendation import Layout, Recommendation

SWEEP = "profile.json"
MAX_RANKS = 10  # of one workload

Row = dict[str, Any]


class SweepView:
    """A sweep as the page shows it, read from its folder."""

    def __init__(self, name: str, folder: Folder) -> None:
        record = json.loads(folder.read(SWEEP))
        check_version(record, folder)
        self.name = name
        self.folder = folder
        best = record["recommendation"]
        self.recommendation = Recommendation.model_validate(best) if best else None
        self.no_recommendation = record["no_recommendation"] or "The sweep has not finished."
        self.rankings: dict[str, list[Recommendation]] = defaultdict(list)  # by workload, fastest first
        for row in record["ranking"]:
            if row["rank"] <= MAX_RANKS:
                self.rankings[_workload(row)].append(Recommendation.model_validate(row))

        results = [_named(result) for result in read_lines(folder, "results.jsonl")]
        measured = [row for row in results if "error" not in row]
        self.measured: dict[str, list[Row]] = defaultdict(list)  # by phase, fastest first
        for row in sorted(measured, key=lambda row: (row["phase"], -row.get("tokens_per_second", 0))):
            self.measured[row["phase"]].append(row)
        failed = [row for row in results if "error" in row]
        self.unmeasured = [row | {"outcome": row["failure"].replace("_", " "), "why": row["error"]} for row in failed]
        self.unmeasured += [_named(row) | {"outcome": "left out", "why": row["reason"]} for row in record["left_out"]]
        setups = {setup["id"] for setup in read_lines(folder, "setups.jsonl")}
        state = "Finished" if record["finished"] else "Unfinished"
        self.progress = f"{state}: {len(measured)} of {len(setups)} setups measured"


def _named(setup: Row) -> Row:
    return setup | {"workload": _workload(setup), "layout": Layout.model_validate(setup["layout"])}


def _workload(row: Row) -> str:
    labels = [row["model"], row["dataset"], row["algorithm"], f"{row['prompts_per_step']} prompts a step"]
    return " · ".join(filter(None, labels))
