"""`trace.json`: every process's phases, in the Trace Event format that Perfetto opens.

A process has a thread for each of its phases, and a thread's slices never overlap.
"""

import json
import threading
from collections import defaultdict
from typing import Any

from rljob.stats.summary import Interval, Spans, Tracks, joined

TRACE = "trace.json"


def read_trace(text: bytes) -> Tracks:
    """Intervals by process and phase. Raises ValueError if this is no trace of ours."""
    tracks: Tracks = defaultdict(list)
    try:
        events = json.loads(text)["traceEvents"]
        processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
        for event in events:
            if event["ph"] == "X":
                interval = (event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6)
                tracks[processes[event["pid"]], event["name"]].append(interval)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a timeline ({error!r})") from error
    return dict(tracks)


class Timeline(Spans):
    """The latest spans of a run, with no gap closed. It may be used from any thread."""

    def __init__(self, most: int, earlier: Tracks | None = None) -> None:
        super().__init__(earlier or {})
        self._most = most
        self._added = 0  # since the last trimming
        self._lock = threading.Lock()

    def render(self) -> bytes:
        with self._lock:
            self._trim()
            tracks = sorted((track, list(intervals)) for track, intervals in self.tracks.items())
        events: list[dict[str, Any]] = []
        pids: dict[str, int] = {}
        for number, ((process, phase), intervals) in enumerate(tracks, 1):
            if process not in pids:
                pids[process] = number
                events.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": process}})
            # To Perfetto a thread whose number is its process's is the main thread.
            where = {"pid": pids[process], "tid": len(tracks) + number}
            events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": phase}})
            for start, end in ((round(start * 1e6), round(end * 1e6)) for start, end in intervals):
                events.append({"ph": "X", "name": phase, **where, "ts": start, "dur": end - start})
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")).encode()

    def _extend(self, process: str, phase: str, intervals: list[Interval]) -> None:
        with self._lock:
            self.tracks.setdefault((process or "driver", phase), []).extend(intervals)
            self._added += len(intervals)
            if self._added > self._most:
                self._trim()

    def _trim(self) -> None:
        apart = [(interval, track) for track, intervals in self.tracks.items() for interval in joined(intervals)]
        apart.sort(key=lambda pair: pair[0][1])
        self.tracks = {}
        self._added = 0
        for interval, track in apart[max(0, len(apart) - self._most) :]:
            self.tracks.setdefault(track, []).append(interval)
