"""What `run`, `eval` and `profile` share: fitting a job to this machine, a Ray to run on, a monitor and signals."""

import asyncio
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TypeVar

from rljob.cli.errors import SIGNALS, Ending
from rljob.errors import UserError
from rljob_api.driver import MANAGED_ENV
from rljob_api.job import Spec

if TYPE_CHECKING:
    from rljob.driver.status import Monitor

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Spec)


def is_managed() -> bool:
    """Whether the operator has started this process."""
    return bool(os.environ.get(MANAGED_ENV))


@contextmanager
def monitored(namespace: str | None, name: str, metrics_port: int | None, ending: Ending) -> Iterator["Monitor"]:
    """Meanwhile, whatever users' code prints goes to stderr."""
    from rljob.driver.status import Monitor, serving

    monitor = Monitor(namespace or "", name)
    ending.progress = lambda: monitor.progress
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if metrics_port is not None:
            port = stack.enter_context(serving(monitor, metrics_port, everywhere=is_managed()))
            log.info("Serving /metrics and /status on port %d", port)
        log.info("Checking %s", name)
        yield monitor


@contextmanager
def handling_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """On the running event loop. Afterwards signals are ignored, since all that is left is to tidy up."""
    loop = asyncio.get_running_loop()
    for number in SIGNALS:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


if TYPE_CHECKING:
    from rljob.cluster.producers import RayRoles
    from rljob.driver.preflight import Plan


def accelerators_here() -> int:
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if found and found.type != "mps" else 0


def fitted(spec: S, available: int | None = None) -> S:
    """The job with roles that fit, keeping their proportion as far as it can."""
    available = accelerators_here() if available is None else available
    if 0 < _asked(spec) <= available:
        return spec
    producing, consuming = (role.replicas * role.gpus for role in (spec.producers, spec.consumers))
    colocate = spec.producers.colocate or bool(producing and consuming and available == 1)
    if not available or not (producing and consuming):
        producing, consuming = min(producing, available), min(consuming, available)
    elif colocate:
        producing, consuming = 0, 1
    elif producing + consuming > available:
        consuming = min(max(1, round(available * consuming / (producing + consuming))), available - 1)
        producing = available - consuming
    fields = _with_roles_inside(spec, rewards=True)
    fields |= {"producers": {"gpus": producing, "colocate": colocate}, "consumers": {"gpus": consuming}}
    if colocate:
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
        fields["producers"] |= {"colocate": False, "replicas": spec.consumers.replicas, "gpus": spec.consumers.gpus}
    fields["rollout"]["maxStaleness"] = 0  # no trainer runs beside the producers
    fields["data"]["keepEvalPrompts"] = True  # so no row is trained on, and none need be left out
    return Spec.model_validate(fields)


@contextmanager
def connected(plan: "Plan", address: str | None, managed: bool) -> Iterator["RayRoles"]:
    from rljob.cluster.startup import embedded_ray, joined_ray
    from rljob.models.resolve import model_folder

    if not managed and not plan.spec.producers.replicas:
        raise UserError("producers.replicas is 0, so nothing would ever be generated here. Set it to 1 or more.")
    if address is None:
        if (asked := _asked(plan.spec)) and asked > (available := accelerators_here()):
            raise UserError(
                f"The job's roles ask for {asked} GPUs, and this machine has {available}. "
                "Add --fit, or lower their `gpus` and `replicas`."
            )
        if asked and os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < 2**30:
            log.warning("/dev/shm has under 1 GiB, too little for Ray and NCCL. Start Docker with --ipc=host.")
        model_folder(plan.spec.model)  # downloaded here, where the user sees the progress
        log.info("Starting Ray, and the %s engine", plan.engine)
    with embedded_ray(on_cpus=not _asked(plan.spec)) if address is None else joined_ray(address, patient=managed):
        from rljob.cluster.placement import check_room
        from rljob.cluster.producers import RayRoles

        if address and not managed:
            check_room(plan.spec)
        yield RayRoles(plan, embedded=address is None, managed=managed)


def _with_roles_inside(spec: Spec, rewards: bool) -> dict[str, Any]:
    """The spec's fields, with the other roles moved into the consumers' and, for rewards, the producers' processes."""
    fields = spec.model_dump(mode="json", exclude_none=True)
    sections = [fields.get(name, {}) for name in ("reference", "critic", "visionEncoder")]
    for section in sections + (fields["rewards"] if rewards else []):
        section.pop("role", None)
    return fields


def _devices(accelerators: int) -> str:
    return f"{accelerators} accelerator{'s' * (accelerators > 1)}" if accelerators else "the CPU"


def _asked(spec: Spec) -> int:
    return sum(role.replicas * role.gpus for role in spec.worker_roles.values())
