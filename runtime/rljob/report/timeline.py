"""A run's timeline, cut to what a page can draw."""

import re
from collections import defaultdict
from typing import Any

from rljob.stats.summary import Interval, joined
from rljob.stats.timeline import Tracks

MAX_PROCESSES = 4  # of one role
MAX_SPANS = 4000
FIRST_VIEW = 8  # steps


def timeline_of(tracks: Tracks) -> dict[str, Any] | None:
    """Row labels, and for each phase its spans as (row, start, seconds). Time counts from the trace's first span."""
    ends: dict[str, float] = defaultdict(float)
    for (process, _), intervals in tracks.items():
        ends[process] = max(ends[process], *(end for _, end in intervals))
    if not ends:
        return None
    processes = _chosen(ends)
    origin = min(start for intervals in tracks.values() for start, _ in intervals)
    rows: list[str] = []
    spans: list[tuple[float, float, int, str]] = []
    for process in processes:
        own = {phase: intervals for (name, phase), intervals in tracks.items() if name == process}
        for index, lane in enumerate(_lanes(own)):
            spans += [(end - origin, start - origin, len(rows), phase) for phase in lane for start, end in own[phase]]
            rows.append("" if index else process)
    kept = sorted(spans)[-MAX_SPANS:]
    phases = defaultdict(list)
    for end, start, row, phase in sorted(kept, key=lambda span: span[2:]):
        phases[phase].append((row, round(start, 4), round(end - start, 4)))
    first, last = min(start for _, start, _, _ in kept), kept[-1][0]
    if len(steps := tracks.get(("driver", "train"), [])) > FIRST_VIEW:
        first, last = max(first, steps[-FIRST_VIEW - 1][1] - origin), steps[-1][1] - origin
    notes = [f"{len(processes)} of {len(ends)} processes"] * (len(processes) < len(ends))
    notes += [f"the latest {MAX_SPANS:,} spans"] * (len(kept) < len(spans))
    return {
        "rows": rows,
        "phases": list(phases.items()),
        "shown": [first, last],
        "note": f"Shown: {' and '.join(notes)}. Perfetto opens the whole of trace.json." if notes else "",
    }


def _chosen(ends: dict[str, float]) -> list[str]:
    """Of each role, the processes that worked last. Producers come first, as in the flow of groups."""
    roles = defaultdict(list)
    for process in sorted(ends, key=lambda process: -ends[process]):
        roles[re.split(r"[\s\d-]", process)[0]].append(process)
    order = sorted(roles, key=lambda role: (role != "producer", role == "driver", role))
    return [name for role in order for name in sorted(roles[role][:MAX_PROCESSES], key=lambda n: (len(n), n))]


def _lanes(phases: dict[str, list[Interval]]) -> list[list[str]]:
    """Phases share a row unless one would hide another."""
    lanes: list[list[str]] = []
    for phase in sorted(phases, key=lambda phase: -_covered(phases[phase])):
        for lane in lanes:
            taken, own = [interval for other in lane for interval in phases[other]], phases[phase]
            if _covered(taken + own) - _covered(taken) >= 0.95 * _covered(own):
                lane.append(phase)
                break
        else:
            lanes.append([phase])
    return lanes


def _covered(intervals: list[Interval]) -> float:
    return sum(end - start for start, end in joined(intervals))
