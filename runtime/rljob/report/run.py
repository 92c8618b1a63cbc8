"""What the page shows of a run's folder: its facts, its health, and its timeline, cut to what a page can draw."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from rljob.driver.changes import breaks, by_path
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import headline
from rljob.errors import UserError
from rljob.report.curves import Assessment, Curve, assess_learning, curves_of
from rljob.report.episodes import EpisodeFile, read_episode_files
from rljob.stats.diagnosis import REMEMBERED, WINDOW, diagnose
from rljob.stats.summary import Interval, Tracks, joined
from rljob.stats.timeline import TRACE, read_trace
from rljob.storage import Folder, read_lines
from rljob_api.driver import Diagnosis, Finding

log = logging.getLogger(__name__)

# A page gets passed around, so it leaves out whatever may hold a secret: env, code, arguments, URLs, pod templates.
SHOWN_SETTINGS = re.compile(
    r"model\.(name|revision|dtype|lora\..+)|(algorithm|training|evaluation)\..+|rollout\.(?!engineArgs).+"
    r"|data\.(train\.\d+\.(name|subset|split|limit|weight)|systemPrompt|promptTemplate|maxPromptTokens|shuffle)"
    r"|rewards\.\d+\.(type|name|weight|function)|agent\.maxTurns"
    r"|(producers|consumers)\.(replicas|gpus|pool|colocate|(parallelism|autoscale)\..+)"
)

MAX_PROCESSES = 4  # of one role
MAX_SPANS = 4000
FIRST_VIEW = 8  # steps


class RunView:
    """A run as the page shows it, read from its folder."""

    def __init__(self, name: str, run: RunFolder) -> None:
        record = run.record
        assert record is not None
        first: list[dict[str, Any]] = []
        latest: deque[dict[str, Any]] = deque(maxlen=REMEMBERED)

        def lines() -> Iterator[dict[str, Any]]:
            """As dicts, all the lines of a long run would take gigabytes."""
            for line in read_lines(run.root, "metrics.jsonl"):
                if not isinstance(line.get("step"), int):
                    raise UserError(f"{run.root}/metrics.jsonl has a line with no step. Repair or remove it.")
                (first if len(first) <= WINDOW else latest).append(line)
                yield line

        self.name = name
        self.record = record
        self._root = run.root
        self.curves = curves_of(lines())
        self.settings = {path: value for path, value in by_path(record["spec"]) if SHOWN_SETTINGS.fullmatch(path)}
        self.settings["data (fingerprint)"] = record["dataFingerprint"][:12]
        self.facts = _facts(record, self.settings, self.curves)
        self.label, self.key = headline(run.spec)  # of the stat that training improves
        samples = self.settings.get("evaluation.samplesPerPrompt", 1)
        self.learning = assess_learning(self.curves, samples, self.label, self.key)
        if notes := breaks(record):
            changed = f"{self.learning.headline}, but the run was changed"
            self.learning = Assessment("neutral", changed, [*notes, *self.learning.details])
        diagnosis = diagnose([*first, *latest], run.spec)
        self.health = _health(diagnosis, self.curves)
        self.bottleneck = _bottleneck(diagnosis)

    @cached_property
    def timeline(self) -> dict[str, Any] | None:
        return _timeline(self._root)

    @cached_property
    def samples(self) -> list[EpisodeFile]:
        return list(read_episode_files(self._root))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _facts(record: dict[str, Any], settings: dict[str, Any], curves: dict[str, Curve]) -> list[str]:
    steps = curves.get("time/step")
    planned = settings.get("training.steps")
    step = int(steps.steps[-1]) if steps else 0
    facts = [f"Finished at step {step:,}"]
    if not record.get("finished"):
        facts = [f"Unfinished, at step {step:,}" + (f" of {planned:,}" if planned else "")]
    if steps:
        facts.append(duration(steps.seconds[-1]))
    if tokens := curves.get("tokens/generated"):
        facts.append(f"{tokens.finite.sum():,.0f} tokens generated")
    if used := sum(curve.finite.sum() for key, curve in curves.items() if key.startswith("accelerator_seconds/")):
        facts.append(f"{used / 3600:,.1f} accelerator-hours")
    if parent := record.get("parent"):
        facts.append(f"forked from step {parent['step']:,} of {parent['folder'].rpartition('/')[2]}")
    return [*facts, *(settings[path] for path in ("model.name", "algorithm.name") if path in settings)]


def _health(diagnosis: Diagnosis, curves: dict[str, Curve]) -> Assessment:
    if not diagnosis.bottleneck:
        return Assessment("neutral", "No step yet", [])
    # The checks look at recent steps, and would not tell of what has passed.
    mishaps = {"steps/skipped": "steps had non-finite gradients", "groups/failed": "prompts were given up"}
    counts = {words: curves[key].finite.sum() for key, words in mishaps.items() if key in curves}
    past = [f"In the whole run, {count:,.0f} {words}." for words, count in counts.items() if count]
    warnings = diagnosis.warnings
    if len(warnings) == 1:
        return Assessment("bad", warnings[0].title, [_details(warnings[0]), *past])
    if warnings:
        return Assessment("bad", f"{len(warnings)} warnings", [warning.text for warning in warnings] + past)
    if len(curves["time/step"].steps) < WINDOW:
        return Assessment("neutral", "No warning so far", [f"Most checks need {WINDOW} steps.", *past])
    checked = "Recent steps pass the checks on reward, entropy, gradients, the log-probability gap and failures."
    return Assessment("good", "Yes: no warning", [checked, *past])


def _bottleneck(diagnosis: Diagnosis) -> Assessment:
    if not diagnosis.bottleneck:
        return Assessment("neutral", "No step yet", [])
    if diagnosis.bottleneck.code == "none":
        return Assessment("good", "Nothing", [_details(diagnosis.bottleneck)])
    return Assessment("neutral", diagnosis.bottleneck.title, [_details(diagnosis.bottleneck)])


def _details(finding: Finding) -> str:
    return f"{finding.figures[:1].upper()}{finding.figures[1:]}. {finding.remedy}"


def _timeline(folder: Folder) -> dict[str, Any] | None:
    try:
        return timeline_of(read_trace(folder.read(TRACE)))
    except FileNotFoundError:
        return None
    except ValueError as error:
        log.warning("%s/%s is left out: %s", folder, TRACE, error)
        return None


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
    shown = [min(start for _, start, _, _ in kept), kept[-1][0]]
    steps = tracks.get(("driver", "train"), [])
    if len(steps) > FIRST_VIEW:
        shown = [max(shown[0], steps[-FIRST_VIEW - 1][1] - origin), steps[-1][1] - origin]
    notes = [f"{len(processes)} of {len(ends)} processes"] if len(processes) < len(ends) else []
    if len(kept) < len(spans):
        notes.append(f"the latest {MAX_SPANS:,} spans")
    return {
        "rows": rows,
        "phases": list(phases.items()),
        "shown": shown,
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
            taken = [interval for other in lane for interval in phases[other]]
            own = phases[phase]
            if _covered(taken + own) - _covered(taken) >= 0.95 * _covered(own):
                lane.append(phase)
                break
        else:
            lanes.append([phase])
    return lanes


def _covered(intervals: list[Interval]) -> float:
    return sum(end - start for start, end in joined(intervals))
