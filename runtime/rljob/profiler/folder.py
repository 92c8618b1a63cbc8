"""A sweep's folder. Files are replaced whole, so that a reader or the next attempt never meets half of one."""

import json
from collections.abc import Iterable
from typing import Any

from rljob.errors import UserError
from rljob.redaction import public_spec, redact
from rljob.storage import Folder, check_version, versioned

SUMMARY, SETUPS, RESULTS, JOB = "profile.json", "setups.jsonl", "results.jsonl", "job.yaml"
EARLIER = "earlier-results.jsonl"  # of setups that the plan no longer has, and may have again
STATE = "state.json"

Line = dict[str, Any]


class SweepFolder:
    def __init__(self, location: str) -> None:
        self.root = Folder(location)
        names = self.root.names()
        if SUMMARY not in names and (taken := {"run.json", SETUPS, RESULTS, JOB, STATE}.intersection(names)):
            raise UserError(f"{self.root} holds {min(taken)}, and is no sweep's folder. Choose another output folder.")
        if SUMMARY in names:
            try:
                check_version(json.loads(self.root.read(SUMMARY)), self.root)
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{self.root / SUMMARY} is not rljob's. Choose another output folder.") from None
        self.results = {line["id"]: line for name in (EARLIER, RESULTS) for line in self._read_lines(name)}
        state = next(iter(self._read_lines(STATE)), {})
        self.tries: dict[str, int] = state.get("tries", {})  # of setups that were begun and have no result
        self.lengths: dict[str, list[Any]] = state.get("lengths", {})

    def forget_crashes(self) -> None:
        self.results = {key: line for key, line in self.results.items() if line.get("failure") != "crash"}

    def write_plan(self, summary: Line, setups: list[Line]) -> None:
        try:
            self.write_summary(summary)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UserError(f"Cannot write to {self.root}: {error.strerror}. Choose another output folder.") from None
        planned = {setup["id"] for setup in setups}
        earlier = [line for key, line in self.results.items() if key not in planned]
        if earlier or self.root.has(EARLIER):
            self.write_results(self.results.values())  # so that each is in some file at every moment
            self._write_lines(EARLIER, earlier)
        self._write_lines(SETUPS, setups)

    def write_results(self, results: Iterable[Line]) -> None:
        self._write_lines(RESULTS, results)

    def write_state(self) -> None:
        self._write_lines(STATE, [{"tries": self.tries, "lengths": self.lengths}])

    def write_summary(self, summary: Line) -> None:
        if "spec" in summary:
            left_out = [_public(line) for line in summary["left_out"]]
            summary = summary | {"spec": public_spec(summary["spec"]), "left_out": left_out}
        self.root.write(SUMMARY, json.dumps(versioned(summary), indent=1).encode())

    def _write_lines(self, name: str, lines: Iterable[Line]) -> None:
        self.root.write(name, "".join(f"{json.dumps(_public(line))}\n" for line in lines).encode())

    def _read_lines(self, name: str) -> list[Line]:
        if not self.root.has(name):
            return []
        try:
            lines = [json.loads(line) for line in self.root.read(name).splitlines() if line.strip()]
        except ValueError:
            lines = [None]
        if not all(isinstance(line, dict) and (name == STATE or "id" in line) for line in lines):
            raise UserError(f"{self.root / name} is damaged. Keep one whole JSON object on each line, or remove it.")
        return lines


def _public(line: Line) -> Line:
    return line | {key: redact(line[key]) for key in ("error", "reason") if key in line}
