"""Checkpoints in a run folder: finds them, commits them and prunes them.

A checkpoint's shards and logs go in `checkpoints/step-N/attempt-K`. It exists once `step-N/manifest.json` names them,
which is written last, as an object store cannot rename.
"""

import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

from rljob.driver.buffer import LedgerState
from rljob.driver.metrics import LEDGER, METRICS
from rljob.driver.run_folder import RunFolder
from rljob.storage import Folder, check_version, versioned

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    """All that training goes on from after a step. `folder` has the shards and the logs."""

    step: int
    ledger_state: LedgerState
    folder: Folder
    pauses: tuple[float, ...] = ()  # the seconds that training waited for the latest saves, ending with this one

    @property
    def home(self) -> Folder:
        """The `step-N` folder, which has the manifest."""
        return Folder(self.folder.url.rpartition("/")[0])

    @property
    def shards(self) -> str:
        return (self.folder / "shards").url


def step_of(checkpoint: Checkpoint | None) -> int:
    return checkpoint.step if checkpoint else 0


def own_step(start: Checkpoint | None, run: RunFolder) -> int | None:
    """The checkpoint's step if it is the run's own, and not one that it forks."""
    if start and start.home.url == (run.root / f"checkpoints/step-{start.step}").url:
        return start.step
    return None


def saved_steps(root: Folder) -> list[int]:
    """The steps that have a folder, whole or not, latest first."""
    matches = (re.fullmatch(r"step-(\d+)", name) for name in (root / "checkpoints").names())
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def draft_steps(root: Folder) -> list[int]:
    """The steps that have a folder, but were never committed."""
    return [step for step in saved_steps(root) if not root.has(f"checkpoints/step-{step}/{MANIFEST}")]


def read_checkpoint(root: Folder, step: int, damaged: dict[str, str]) -> Checkpoint | None:
    """A step's checkpoint, if it was committed and every file has its size.

    A later rljob's is refused, or we would prune it. The cause of any damage is added to `damaged`.
    """
    home = root / f"checkpoints/step-{step}"
    if home.url in damaged or not home.has(MANIFEST):
        return None
    try:
        manifest = json.loads(home.read(MANIFEST))
        check_version(manifest, home)
        folder = home / manifest["folder"]
        sizes = folder.sizes()
        cut = [name for name, size in manifest["files"].items() if sizes.get(name) != size]
        if not cut:
            retired = frozenset((source, row) for source, rows in manifest.get("retired", {}).items() for row in rows)
            ledger_state = LedgerState(manifest["cursor"], tuple(manifest["unsettled"]), retired)
            return Checkpoint(step, ledger_state, folder, tuple(map(float, manifest.get("pauseSeconds", ()))))
        cause = f"{cut[0]} is missing or cut off"
    except (ValueError, KeyError, TypeError):
        cause = f"{MANIFEST} is damaged"
    _note_damage(home, cause, damaged)
    return None


def whole_steps(root: Folder, damaged: dict[str, str]) -> list[int]:
    """The steps that have a whole checkpoint, earliest first."""
    return [step for step in reversed(saved_steps(root)) if read_checkpoint(root, step, damaged)]


def latest_checkpoint(root: Folder, damaged: dict[str, str]) -> Checkpoint | None:
    return next(filter(None, (read_checkpoint(root, step, damaged) for step in saved_steps(root))), None)


def loadable_checkpoint(root: Folder, damaged: dict[str, str], step: int | None = None) -> Checkpoint | None:
    """The checkpoint of `step`, or else the latest, whose logs can be read. Workers check shards as they load them."""
    steps = saved_steps(root) if step is None else [step]
    for each in steps:
        if checkpoint := read_checkpoint(root, each, damaged):
            broken = [name for name in (METRICS, LEDGER) if not _is_log(checkpoint.folder.read(name))]
            if not broken:
                return checkpoint
            _note_damage(checkpoint.home, f"{broken[0]} is damaged", damaged)
    return None


def _is_log(content: bytes) -> bool:
    try:
        return all(isinstance(json.loads(line)["step"], int) for line in content.splitlines())
    except (ValueError, KeyError, TypeError):
        return False


def _note_damage(home: Folder, cause: str, damaged: dict[str, str]) -> None:
    damaged[home.url] = f"Cannot load {home}: {cause}."
    log.warning("Passing over the damaged checkpoint %s: %s", home, cause)


def commit(run: RunFolder, draft: Checkpoint) -> None:
    """Writes the manifest, which makes a draft a checkpoint."""
    manifest = {
        "step": draft.step,
        "folder": f"attempt-{run.attempt}",
        "cursor": draft.ledger_state.cursor,
        "unsettled": draft.ledger_state.unsettled,
        "files": draft.folder.sizes(),
        "pauseSeconds": draft.pauses,
    }
    if draft.ledger_state.retired:
        by_source = groupby(sorted(draft.ledger_state.retired), lambda each: each[0])
        manifest["retired"] = {source: [row for _, row in rows] for source, rows in by_source}
    run.fence()
    run.root.write(f"checkpoints/step-{draft.step}/{MANIFEST}", json.dumps(versioned(manifest), indent=2).encode())
    run.damaged.pop(draft.home.url, None)


def remove_drafts(run: RunFolder) -> None:
    """Frees what earlier attempts wrote and did not commit. After our claim they never can."""
    run.fence()
    for step in draft_steps(run.root):
        run.root.remove(f"checkpoints/step-{step}")


def prune(run: RunFolder, latest: int, keep: int, best: Collection[int] = ()) -> None:
    """Keeps the last `keep` whole checkpoints up to step `latest`, and the `best`, without what other attempts left."""
    for step in saved_steps(run.root):
        if step > latest:
            continue
        checkpoint = read_checkpoint(run.root, step, run.damaged) if keep > 0 or step in best else None
        run.fence()
        home = run.root / f"checkpoints/step-{step}"
        if checkpoint:
            keep -= 1
            for name in home.names():
                if name != MANIFEST and (home / name).url != checkpoint.folder.url:
                    home.remove(name)
        else:
            home.remove(MANIFEST)  # first, so that a half-removed checkpoint is no checkpoint
            run.root.remove(f"checkpoints/step-{step}")
