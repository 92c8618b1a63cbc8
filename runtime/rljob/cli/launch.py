"""What the commands with workers share: fitting a job to this machine, a Ray to run on, a monitor and signals.

It imports nothing slow, so that `/status` answers while the command's own module is still being imported.
"""

import asyncio
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from rljob.cli.errors import SIGNALS, Ending
from rljob.driver.status import Monitor, serving
from rljob.errors import UserError
from rljob_api.driver import MANAGED_ENV
from rljob_api.job import RLJob, Spec
from rljob_api.manifest import load_manifest
from rljob_api.pods import CACHE_MOUNT
from rljob_api.profile import RLProfile
from rljob_api.roles import MODEL_SECTIONS

if TYPE_CHECKING:
    from rljob.cluster.producers import RayCluster
    from rljob.driver.preflight import Plan

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Spec)


def load_profile(manifest: Path, overrides: list[str]) -> RLProfile:
    profile = load_manifest(manifest, overrides)
    if not isinstance(profile, RLProfile):
        raise UserError(f"{manifest} holds an RLJob. To measure it, add --set kind=RLProfile.")
    return profile


@dataclass(frozen=True)
class Launch:
    """A long command that has begun: its options, and the monitor that shows its progress."""

    folder: str  # the manifest's
    fit: bool
    address: str | None
    managed: bool  # whether the operator has started this process
    monitor: Monitor
    stdout: TextIO  # for the command's result


@contextmanager
def launched(
    job: RLJob | RLProfile, manifest: Path, fit: bool, address: str | None, metrics_port: int | None, ending: Ending
) -> Iterator[Launch]:
    """Serves the job's progress. Meanwhile, whatever users' code prints goes to stderr."""
    monitor = Monitor(job.metadata.get("namespace") or "", job.name)
    ending.progress = lambda: monitor.progress
    managed = bool(os.environ.get(MANAGED_ENV))
    launch = Launch(str(manifest.absolute().parent), fit, address, managed, monitor, sys.stdout)
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if metrics_port is not None:
            port = stack.enter_context(serving(monitor, metrics_port, everywhere=managed))
            log.info("Serving /metrics and /status on port %d", port)
        log.info("Checking %s", job.name)
        yield launch


@contextmanager
def handling_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Handles signals on the running event loop. Afterwards they are ignored, since only tidying up is left."""
    loop = asyncio.get_running_loop()
    for number in SIGNALS:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


def accelerators_here() -> int:
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if found and found.type != "mps" else 0


def fitted(spec: S, available: int | None = None) -> S:
    """The job with roles that fit, keeping their proportion as far as it can."""
    available = accelerators_here() if available is None else available
    if 0 < _gpus_asked(spec) <= available:
        return spec
    producing, consuming = (role.replicas * role.gpus for role in (spec.producers, spec.consumers))
    producing = producing if spec.has_producers else 0
    colocate = spec.producers.colocate or bool(producing and consuming and available == 1)
    if not available or not (producing and consuming):
        producing = min(producing, available)
        consuming = min(consuming, available)
    elif colocate:
        producing = 0
        consuming = 1
    elif producing + consuming > available:
        consuming = min(max(1, round(available * consuming / (producing + consuming))), available - 1)
        producing = available - consuming
    fields = _with_roles_inside(spec, rewards=True)
    fields |= {"producers": {"gpus": producing, "colocate": colocate}, "consumers": {"gpus": consuming}}
    if colocate:
        fields["producers"]["offload"] = spec.producers.offload
        fields["rollout"].pop("maxStaleness", None)
        log.info("Fitted to this machine: generation and training take turns on %s", _devices(consuming))
    else:
        log.info(
            "Fitted to this machine: generation runs on %s, and training on %s", *map(_devices, (producing, consuming))
        )
    return type(spec).model_validate(fields)


def only_producing(spec: Spec) -> Spec:
    """The job with no accelerators for training."""
    fields = _with_roles_inside(spec, rewards=False)
    fields["consumers"] = {}
    if spec.producers.colocate:
        fields["producers"] |= {"colocate": False, "offload": False}
        fields["producers"] |= {"replicas": spec.consumers.replicas, "gpus": spec.consumers.gpus}
    fields["rollout"]["maxStaleness"] = 0  # no trainer runs beside the producers
    del fields["checkpoint"]
    return Spec.model_validate(fields)


@contextmanager
def connected(plan: "Plan", address: str | None, managed: bool) -> Iterator["RayCluster"]:
    """The job's roles, on an embedded Ray or on the cluster at `address`."""
    from rljob.cluster.startup import embedded_ray, joined_ray
    from rljob.models.download import downloading

    if not managed and not plan.spec.producers.replicas:
        raise UserError("producers.replicas is 0, so nothing would ever be generated here. Set it to 1 or more.")
    asked = _gpus_asked(plan.spec)
    if address is None:
        available = accelerators_here() if asked else 0
        if asked > available:
            raise UserError(
                f"The job's roles ask for {asked} GPUs, and this machine has {available}. "
                "Add --fit, or lower their `gpus` and `replicas`."
            )
        if asked and os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < 2**30:
            log.warning("/dev/shm has under 1 GiB, too little for Ray and NCCL. Start Docker with --ipc=host.")
        log.info("Starting Ray%s", f", and the {plan.engine} engine" * plan.spec.has_producers)
    with ExitStack() as stack:
        # With a cache claim, the download can be over before the job holds any accelerator.
        if address is None or (managed and os.environ.get("HF_HOME", "").startswith(f"{CACHE_MOUNT}/")):
            stack.enter_context(downloading(plan.spec, in_little_memory=managed))
        stack.enter_context(embedded_ray(on_cpus=not asked) if address is None else joined_ray(address, managed))
        from rljob.cluster.actors import WorkerConfig
        from rljob.cluster.placement import check_room
        from rljob.cluster.producers import RayCluster

        if address and not managed:
            check_room(plan.spec)
        yield RayCluster(WorkerConfig.of(plan), embedded=address is None, managed=managed)


def _with_roles_inside(spec: Spec, rewards: bool) -> dict[str, Any]:
    """The spec's fields, with the other roles moved into the consumers' and, for rewards, the producers' processes."""
    fields = spec.model_dump(mode="json", exclude_none=True)
    sections = [fields.get(name, {}) for name in (*MODEL_SECTIONS, "visionEncoder")]
    for section in sections + (fields["rewards"] if rewards else []):
        section.pop("role", None)
    return fields


def _devices(accelerators: int) -> str:
    return f"{accelerators} accelerator{'s' * (accelerators > 1)}" if accelerators else "the CPU"


def _gpus_asked(spec: Spec) -> int:
    return sum(role.replicas * role.gpus for role in spec.worker_roles.values())
