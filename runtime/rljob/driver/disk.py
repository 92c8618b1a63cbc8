"""Whether a checkpoint and the final model fit on the run folder's disk."""

import logging
import shutil

import torch
from rich.filesize import decimal

from rljob.core.roles import models_in, own_pods
from rljob.driver.checkpoints import MANIFEST, Checkpoint, saved_steps, whole_steps
from rljob.driver.preflight import Plan
from rljob.driver.resuming import is_own
from rljob.driver.run_folder import RunFolder
from rljob.errors import UserError
from rljob.models.loading import decoder_of, empty_model, vision_parts
from rljob.models.lora import add_adapter
from rljob.models.resolve import compute_dtype
from rljob_api.job import Spec

log = logging.getLogger(__name__)

_TRAINED_BYTES = 12  # a float32 weight and AdamW's two moments


def saved_bytes(spec: Spec) -> tuple[int, int]:
    """The sizes of a checkpoint and of an exported model."""
    models = {part: model for host in own_pods(spec) for part, model in models_in(spec, host).items()}
    checkpoint = 0
    exported = 0
    for part, model in models.items():
        if part == "reference":
            continue
        lm = empty_model(model, torch.float32)
        if part == "policy":
            dtype = compute_dtype(model, "cuda" if spec.consumers.gpus else "cpu")
            exported = lm.num_parameters() * dtype.itemsize
        for name in vision_parts(lm):
            getattr(lm.base_model, name).requires_grad_(False)
        if model.lora:
            add_adapter(lm, model.lora)
        trained = decoder_of(lm) if part == "critic" else lm
        checkpoint += _TRAINED_BYTES * sum(each.numel() for each in trained.parameters() if each.requires_grad)
    return checkpoint, exported


def check_room(plan: Plan, run: RunFolder, start: Checkpoint | None, is_retry: bool) -> None:
    """Refuses a run that could not be saved. An object store, or a mount of one, does not say how much room it has."""
    if not run.root.is_local or not (disk := shutil.disk_usage(run.root.path)).total:
        return
    settings = plan.spec.checkpoint
    checkpoint, model = saved_bytes(plan.spec)
    drafts = [step for step in saved_steps(run.root) if not run.root.has(f"checkpoints/step-{step}/{MANIFEST}")]
    free = disk.free + sum(sum((run.root / f"checkpoints/step-{step}").sizes().values()) for step in drafts)
    held = len(whole_steps(run.root, run.damaged))
    steps = plan.spec.training.steps
    step = start.step if start else 0
    if steps is not None and step >= steps and is_own(start, run):
        least = model
        most = model
    else:
        # An old checkpoint is removed only once the new one is whole, and the model is written after that.
        least = max(checkpoint, model) if held >= settings.keep else checkpoint + model
        every = settings.export_every_steps
        exports = steps // every - step // every if steps and every else 0
        most = max(0, settings.keep - held) * checkpoint + max(checkpoint, model) + exports * model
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
            "%s. With checkpoint.keep at %d, a long run needs %s, and without that it will wait for room at its end.",
            *(facts, settings.keep, decimal(most)),
        )
