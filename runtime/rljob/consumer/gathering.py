"""Puts the policy's tensors back together, one at a time, to be published or exported."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.distributed.tensor import DTensor

from rljob.consumer.export import Written, file_content, plan_files, write_adapter, write_description, write_weights
from rljob.consumer.model import ShardedModel
from rljob.models.lora import merged
from rljob.storage import Folder
from rljob_api.model import Model

File = tuple[dict[str, Tensor], int, int]  # its tensors, its number, and how many there are in all


def published_weights(policy: ShardedModel) -> Iterator[tuple[str, Tensor]]:
    """A collective. Each tensor comes out on one rank of its stage, the same every time."""
    dims, tensors = policy.dims, _stage_tensors(policy)
    loads, own = [0] * dims.ranks_per_stage, set()
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        owner = loads.index(min(loads))
        loads[owner] += tensors[name].numel()
        if owner == dims.rank % dims.ranks_per_stage:
            own.add(name)
    for name, tensor in tensors.items():
        whole = _whole(policy, name, tensor)
        if name in own:
            yield from ({name: whole} if policy.lora else policy.files.as_stored(name, whole)).items()


def export_policy(policy: ShardedModel, model: Model, url: str, adapter_url: str) -> None:
    """A collective. A rank that cannot write goes on with the others, and then all of them raise."""
    dims, folder = policy.dims, Folder(url)
    failures: list[Exception] = []
    if policy.lora:
        parts = dims.all_gather({name: tensor.cpu() for name, tensor in published_weights(policy)})
        adapter = {name: tensor for part in parts for name, tensor in part.items()}
        files = _merged_files(policy, adapter, policy.lora.scale)
        if dims.rank == 0:
            with _noted(failures):
                write_adapter(Folder(adapter_url), model, adapter)
    else:
        files = _gathered_files(policy)

    written: Written = {}
    for file in files:
        with _noted(failures):
            written |= {} if failures else write_weights(folder, *file)
    written = {name: place for part in dims.all_gather(written) for name, place in part.items()}
    _raise_together(policy, failures)
    if dims.rank == 0:
        with _noted(failures):
            write_description(folder, model, policy.lm, policy.dtype, written)
    _raise_together(policy, failures)


def _gathered_files(policy: ShardedModel) -> Iterator[File]:
    """A stage's ranks each collect one file, so that they can write at the same time."""
    dims, tensors = policy.dims, _stage_tensors(policy)
    extras = policy.files.extras if dims.is_first_stage else {}
    plan = plan_files({name: tensor.shape for name, tensor in tensors.items()}, policy.dtype, extras)
    counts = dims.all_gather(len(plan))[:: dims.ranks_per_stage]  # of each stage's files
    turn = dims.rank % dims.ranks_per_stage
    for first in range(0, len(plan), dims.ranks_per_stage):
        own: dict[str, Tensor] = {}
        for index, names in enumerate(plan[first : first + dims.ranks_per_stage]):
            for name in filter(tensors.__contains__, names):
                whole = _whole(policy, name, tensors[name])
                if index == turn:
                    own[name] = whole.cpu()
        if first + turn < len(plan):
            stored = file_content(policy.files, plan[first + turn], own.items())
            yield stored, sum(counts[: dims.stage]) + first + turn, sum(counts)


def _merged_files(policy: ShardedModel, adapter: dict[str, Tensor], scale: float) -> Iterator[File]:
    dims, files = policy.dims, policy.files
    plan = plan_files(files.shapes, policy.dtype, files.extras)
    for number in range(dims.rank, len(plan), dims.stages * dims.ranks_per_stage):
        trained = merged(files, plan[number], adapter, scale, policy.dtype)
        yield file_content(files, plan[number], trained), number, len(plan)


@contextmanager
def _noted(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)


def _raise_together(policy: ShardedModel, failures: list[Exception]) -> None:
    messages = [message for part in policy.dims.all_gather([repr(error) for error in failures]) for message in part]
    if messages:
        raise failures[0] if failures else OSError(messages[0])


def _stage_tensors(policy: ShardedModel) -> dict[str, Tensor]:
    """The first stage also speaks for a vision tower, which it reads from the files that training began with."""
    own = {name.removeprefix("lm."): tensor for name, tensor in policy.tensors().items() if not policy.is_twin(name)}
    if policy.files.vision and policy.dims.is_first_stage and not policy.lora:
        own |= policy.files.read(policy.files.vision)
    return own


def _whole(policy: ShardedModel, name: str, tensor: Tensor) -> Tensor:
    """Cast first, so that less is sent. An adapter stays float32, so that merging it rounds only once."""
    cast = tensor.detach().to(policy.dtype if name in policy.files.parameters else tensor.dtype)
    return cast.full_tensor() if isinstance(cast, DTensor) else cast
