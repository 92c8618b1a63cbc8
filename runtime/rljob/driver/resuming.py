"""Whether a job may go on in a run folder, from which checkpoint, and whether there is room to save it."""

import logging
import re
import shutil
from contextlib import suppress

import torch
from rich.filesize import decimal

from rljob.core.roles import POLICY, loaded_models
from rljob.data.mixture import fingerprint_difference
from rljob.driver import checkpoints
from rljob.driver.buffer import LedgerState
from rljob.driver.changes import Provenance, by_the_user, in_words, of_the_model, of_the_result, since_step
from rljob.driver.checkpoints import Checkpoint, own_step, step_of
from rljob.driver.metrics import LEDGER, METRICS
from rljob.driver.preflight import Plan, is_finished, locate_fork
from rljob.driver.run_folder import RunFolder
from rljob.errors import DamagedCheckpoint, UnfitCheckpoint, UserError
from rljob.models.loading import decoder_of, empty_model, vision_parts
from rljob.models.lora import add_adapter
from rljob.models.resolve import compute_dtype
from rljob_api.job import Spec

log = logging.getLogger(__name__)

_NEW_FOLDER = "choose another folder with --output or storage.path"
_TRAINED_BYTES = 12  # a float32 weight and AdamW's two moments


def check_same_run(plan: Plan, run: RunFolder) -> None:
    """Refuses a job that is not the folder's run. Only a run that is unfinished may change what it trains."""
    if run.record is None:
        return
    changes = by_the_user(run.changes(plan.spec, plan.provenance), run.record, plan.spec)
    refused = differences(run, plan.spec, plan.data.train.fingerprint, plan.provenance)
    if run.finished_step is not None:
        others = of_the_result(changes, is_extended=not is_finished(plan, run))
        refused = list(dict.fromkeys(refused + in_words(others)))
        if refused:
            raise UserError(
                f"{run.root} holds another run, which finished at step {run.finished_step}: {'; '.join(refused)}. "
                f"For a new run, {_NEW_FOLDER}. To fork this one, also set checkpoint.resumeFrom to {run.root}. "
                "To extend it, change nothing but training.steps or training.epochs."
            )
    if refused:
        raise UserError(f"{run.root} holds another run: {'; '.join(refused)}. For a new run, {_NEW_FOLDER}.")
    owner = run.record.get("job")
    others = of_the_result(changes, is_extended=True)
    if run.job and owner and owner != run.job and others:
        raise UserError(
            f"{run.root} holds another run, that of the RLJob {owner}: {'; '.join(in_words(others))}. "
            f"For a new run, {_NEW_FOLDER}. To fork that one, also set checkpoint.resumeFrom to {run.root}."
        )
    if "code" not in run.record and plan.provenance.modules.keys() - plan.spec.code.files.keys():
        log.warning("%s has no copy of your modules, so rljob cannot tell whether they were edited.", run.root)


def differences(run: RunFolder, spec: Spec, fingerprint: str | None, provenance: Provenance | None = None) -> list[str]:
    """Where a job is not the run that a folder holds. With no fingerprint, the data may differ."""
    changes = run.changes(spec, provenance)
    found = in_words(of_the_model(changes))
    if fingerprint and "data.shuffle" in changes:
        found += in_words({"data.shuffle": changes["data.shuffle"]})
    if fingerprint and run.record and fingerprint != run.record["dataFingerprint"]:
        found.append(fingerprint_difference(run.record["dataFingerprint"], fingerprint))
    return found


def check_model_is_there(run: RunFolder) -> None:
    """Refuses a finished run whose model is gone."""
    model = run.root / "model"
    if not model.sizes():
        raise UserError(
            f"{run.root} finished at step {run.finished_step}, but {model} is gone. "
            f"`rljob export {run.root} --output {model}` writes it again. For a new run, {_NEW_FOLDER}."
        )


def check_resumable(plan: Plan, run: RunFolder, is_retry: bool) -> Checkpoint | None:
    """Returns the starting point. After a crash before the first checkpoint, only a retry starts again unasked."""
    start = starting_point(plan, run)
    if own_step(start, run):
        _check_no_new_fork(plan, run)
    elif not is_retry and not plan.spec.checkpoint.allow_restart and _last_logged_step(run) > step_of(start):
        raise _no_restart(run, start)
    return start


def starting_point(plan: Plan, run: RunFolder) -> Checkpoint | None:
    """The run's own latest checkpoint that is not known to be damaged, or else the one that it forks."""
    if own := checkpoints.loadable_checkpoint(run.root, run.damaged):
        return own
    start = _fork_point(plan, run) if plan.spec.checkpoint.resume_from else None
    if _has_saved(run) and not plan.spec.checkpoint.allow_restart:
        raise _no_restart(run, start)
    return start


def announce(plan: Plan, run: RunFolder, start: Checkpoint | None) -> None:
    """Says where an attempt starts, and how its job differs from the one that trained the steps before."""
    source = _source_of(plan, run, start)
    if start:
        log.info("Resuming from step %d%s", start.step, "" if source is run else f" of {source.root}")
    if _replaces_history(run, start):
        log.warning(
            "%s had come to step %d, but has no checkpoint of it that loads, so training starts again from step %d. "
            "Its logs and models are kept in %s.",
            *(run.root, run.finished_step or _last_logged_step(run), step_of(start), run.root / _shelf(run)),
        )
    if changes := of_the_result(source.changes(plan.spec, plan.provenance)):
        log.warning("From step %d on, the run has changed: %s.", step_of(start) + 1, "; ".join(in_words(changes)))
    versions = source.other_libraries()
    if start and versions:
        log.info("%s", versions)


def note_parent(plan: Plan, run: RunFolder, start: Checkpoint | None) -> None:
    """Records in a fork's run.json where it starts, and how it differs from the job that trained that step."""
    if own_step(start, run):
        return
    parent = _source_of(plan, run, start)
    if not (start and parent.record):
        run.note_parent(None)
        return
    changes = since_step(parent.changes(plan.spec, plan.provenance), parent.record, start.step)
    changes.pop("checkpoint.resumeFrom", None)
    if parent.record["dataFingerprint"] != plan.data.train.fingerprint:
        changes["data.train.rows"] = {"from": parent.record["dataFingerprint"], "to": plan.data.train.fingerprint}
    run.note_parent({"folder": str(parent.root), "step": start.step, "changes": changes})


def skip_damaged(plan: Plan, run: RunFolder, start: Checkpoint, error: DamagedCheckpoint) -> None:
    """Notes that the workers could not load a checkpoint. Raises if an earlier one would fare no better."""
    versions = _source_of(plan, run, start).other_libraries() if isinstance(error, UnfitCheckpoint) else ""
    if versions:
        raise UserError(
            f"{error} {versions} Another version may name or shape tensors otherwise, so resume with the one that "
            "wrote it. Nothing was changed."
        ) from error
    log.warning("%s Passing over step %d.", error, start.step)
    run.damaged[start.home.url] = str(error)


def _replaces_history(run: RunFolder, start: Checkpoint | None) -> bool:
    """Whether starting here trains more again than the steps since the last checkpoint of an unfinished run."""
    if run.finished_step is not None:
        return run.finished_step > step_of(start)
    return not own_step(start, run) and _last_logged_step(run) > step_of(start)


def take_over(run: RunFolder, start: Checkpoint | None) -> None:
    """Makes an earlier run's folder this attempt's. After a failure it can be called again."""
    if not run.has_begun and _replaces_history(run, start):
        _shelve_history(run, step_of(start))
    run.begin(step_of(start), own_step(start, run))


def _shelve_history(run: RunFolder, step: int) -> None:
    """Keeps what training again from `step` would replace."""
    run.fence()
    for name in (METRICS, LEDGER):
        if run.root.has(name):
            run.root.write(f"{_shelf(run)}/{name}", run.root.read(name))
    exports = [re.fullmatch(r"step-(\d+)", name) for name in (run.root / "exports").names()]
    for name in ("model", "adapter", *(f"exports/{found[0]}" for found in exports if found and int(found[1]) > step)):
        run.root.move(name, f"{_shelf(run)}/{name}")


def _shelf(run: RunFolder) -> str:
    return f"replaced/attempt-{run.attempt}"


def _source_of(plan: Plan, run: RunFolder, start: Checkpoint | None) -> RunFolder:
    """The run that trained the steps before the start."""
    location = plan.spec.checkpoint.resume_from
    return locate_fork(location)[0] if location and not own_step(start, run) else run


def _last_logged_step(run: RunFolder) -> int:
    metrics = run.root.read(METRICS) if run.root.has(METRICS) else b""
    return max(map(int, re.findall(rb'^\{"step": (\d+)', metrics, re.MULTILINE)), default=0)


def _has_saved(run: RunFolder) -> bool:
    """Whether the run has ever had a checkpoint."""
    if run.record is None:
        return False
    if run.record["finished"] or run.record.get("lastCheckpoint"):
        return True
    if "lastCheckpoint" in run.record:
        return False
    return len(checkpoints.saved_steps(run.root)) > len(checkpoints.draft_steps(run.root))


def _no_restart(run: RunFolder, start: Checkpoint | None) -> UserError:
    record = run.record or {}
    step = run.finished_step or max(_last_logged_step(run), record.get("lastCheckpoint") or 0)
    causes = [cause for url, cause in run.damaged.items() if url.startswith(f"{run.root.url}/")]
    progress = "finished at" if run.finished_step else "has come to"
    sentences = [
        f"{run.root} {progress} step {step}, but holds no whole checkpoint.",
        *causes,
        run.other_libraries() if causes else "",
        "Nothing was changed.",
        f"To train on from its model, set model.name to {run.root / 'model'} and {_NEW_FOLDER}."
        if (run.root / "model").sizes()
        else f"For a new run, {_NEW_FOLDER}.",
        f"To start again from step {step_of(start)} in this one, set checkpoint.allowRestart=true.",
    ]
    return UserError(" ".join(filter(None, sentences)))


def _check_no_new_fork(plan: Plan, run: RunFolder) -> None:
    """Refuses a new `checkpoint.resumeFrom`, which would be ignored, since a run's own checkpoints come first."""
    location = plan.spec.checkpoint.resume_from
    if not location or "checkpoint.resumeFrom" not in run.changes(plan.spec):
        return
    parent = None
    with suppress(UserError):  # a fork outlives its parent
        parent = locate_fork(location)[0]
    was_fork = run.record and run.record["spec"]["checkpoint"]["resumeFrom"]
    if parent or not was_fork:
        raise UserError(
            f"checkpoint.resumeFrom is {location}, but {run.root} holds a run that did not start there. "
            f"For a fork, {_NEW_FOLDER}. To go on with this run, remove the field."
        )


def _fork_point(plan: Plan, run: RunFolder) -> Checkpoint:
    location = plan.spec.checkpoint.resume_from
    assert location
    parent, step = locate_fork(location)
    checkpoint = checkpoints.loadable_checkpoint(parent.root, run.damaged, step)
    if checkpoint is None:
        wanted = "" if step is None else f" of step {step}"
        causes = [cause for url, cause in run.damaged.items() if url.startswith(f"{parent.root.url}/")]
        saved = ", ".join(map(str, checkpoints.whole_steps(parent.root, run.damaged))) or "none"
        problem = f"checkpoint.resumeFrom: {parent.root} has no whole checkpoint{wanted}."
        pruning = [] if causes else ["A run prunes all but its last checkpoint.keep, and those of keepBest."]
        raise UserError(" ".join([problem, *causes, f"Its saved steps: {saved}.", *pruning]))
    if refused := differences(parent, plan.spec, None, plan.provenance):
        raise UserError(f"checkpoint.resumeFrom: {location} is of another model: {'; '.join(refused)}.")
    steps = plan.spec.training.steps
    if steps is not None and steps <= checkpoint.step:
        raise UserError(f"training.steps is {steps}, but the fork starts at step {checkpoint.step}. Raise it.")
    if differences(parent, plan.spec, plan.data.train.fingerprint):
        return Checkpoint(checkpoint.step, LedgerState(), checkpoint.folder)  # other data starts from its top
    if plan.last_position is not None and plan.last_position <= checkpoint.ledger_state.settled:
        raise UserError(f"training.epochs is {plan.spec.training.epochs}, which the fork has behind it. Raise it.")
    return checkpoint


def saved_bytes(spec: Spec) -> tuple[int, int]:
    """The sizes of a checkpoint and of an exported model."""
    checkpoint = 0
    exported = 0
    for named in loaded_models(spec):
        if not named.is_trained:
            continue
        with torch.device("meta"):  # a driver's node may refuse even to reserve a layer's experts
            lm = empty_model(named.model, torch.float32)
        if named.name == POLICY:
            dtype = compute_dtype(named.model, "cuda" if spec.consumers.gpus else "cpu")
            exported = lm.num_parameters() * dtype.itemsize
        for name in vision_parts(lm):
            getattr(lm.base_model, name).requires_grad_(spec.trains_tower and named.name == POLICY)
        if named.model.lora:
            add_adapter(lm, named.model.lora)
        trained = decoder_of(lm) if named.has_value_head else lm
        checkpoint += _TRAINED_BYTES * sum(each.numel() for each in trained.parameters() if each.requires_grad)
    return checkpoint, exported


def check_room(plan: Plan, run: RunFolder, start: Checkpoint | None, is_retry: bool) -> None:
    """Refuses a run that could not be saved. An object store, or a mount of one, does not say how much room it has."""
    disk = shutil.disk_usage(run.root.path) if run.root.is_local else None
    if not disk or not disk.total:
        return
    settings = plan.spec.checkpoint
    keep = settings.keep + (settings.keep_best.count if settings.keep_best else 0)
    checkpoint, model = saved_bytes(plan.spec)
    drafts = checkpoints.draft_steps(run.root)
    free = disk.free + sum(sum((run.root / f"checkpoints/step-{step}").sizes().values()) for step in drafts)
    held = len(checkpoints.whole_steps(run.root, run.damaged))
    steps = plan.spec.training.steps
    step = step_of(start)
    if steps is not None and step >= steps and own_step(start, run):
        least = model
        most = model
    else:
        # An old checkpoint is removed only once the new one is whole, and the model is written after that.
        least = max(checkpoint, model) if held >= keep else checkpoint + model
        every = settings.export_every_steps
        exports = steps // every - step // every if steps and every else 0
        most = max(0, keep - held) * checkpoint + max(checkpoint, model) + exports * model
    facts = (
        f"{run.root} has {decimal(free)} free. A checkpoint takes {decimal(checkpoint)}, and the model {decimal(model)}"
    )
    if free < least:
        # Others may have filled a shared disk for the moment, which must not end a job that has been running.
        raise (OSError if is_retry and run.record else UserError)(
            f"{facts}, so the run could not be saved. Make room for {decimal(most)}, or choose another folder with "
            "--output or storage."
        )
    if free < most:
        log.warning(
            "%s. With checkpoint.keep%s at %d, a long run needs %s, and without that it will wait for room at its end.",
            *(facts, " and keepBest together" if settings.keep_best else "", keep, decimal(most)),
        )
