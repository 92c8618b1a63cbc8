"""Puts the policy's tensors back together, one at a time, to be published or exported."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.distributed.tensor import DTensor

from rljob.consumer.export import Written, file_content, plan_files, write_adapter, write_description, write_weights
from rljob.consumer.model import Network
from rljob.models.lora import merged
from rljob.storage import Folder
from rljob_api.model import Model

File = tuple[dict[str, Tensor], int, int]  # its tensors, its number, and how many there are in all


def published_weights(policy: Network) -> Iterator[tuple[str, Tensor]]:
    """A collective. Each tensor comes out on one rank of its stage, the same every time."""
    layout, tensors = policy.layout, _stage_tensors(policy)
    loads, own = [0] * layout.stage_size, set()
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        owner = loads.index(min(loads))
        loads[owner] += tensors[name].numel()
        if owner == layout.rank % layout.stage_size:
            own.add(name)
    for name, tensor in tensors.items():
        whole = _whole(policy, name, tensor)
        if name in own:
            yield from ({name: whole} if policy.lora else policy.files.as_stored(name, whole)).items()


def export_policy(policy: Network, model: Model, url: str, adapter_url: str) -> None:
    """A collective. A rank that cannot write goes on with the others, and then all of them raise."""
    layout, folder = policy.layout, Folder(url)
    failures: list[Exception] = []
    if policy.lora:
        parts = layout.from_all({name: tensor.cpu() for name, tensor in published_weights(policy)})
        adapter = {name: tensor for part in parts for name, tensor in part.items()}
        files = _merged_files(policy, adapter, policy.lora.scale)
        if layout.rank == 0:
            with _noted(failures):
                write_adapter(Folder(adapter_url), model, adapter)
    else:
        files = _gathered_files(policy)

    written: Written = {}
    for file in files:
        with _noted(failures):
            written |= {} if failures else write_weights(folder, *file)
    written = {name: place for part in layout.from_all(written) for name, place in part.items()}
    _raise_together(policy, failures)
    if layout.rank == 0:
        with _noted(failures):
            write_description(folder, model, policy.lm, policy.dtype, written)
    _raise_together(policy, failures)


def _gathered_files(policy: Network) -> Iterator[File]:
    """A stage's ranks each collect one file, so that they can write at the same time."""
    layout, tensors = policy.layout, _stage_tensors(policy)
    extras = policy.files.extras if layout.is_first else {}
    plan = plan_files({name: tensor.shape for name, tensor in tensors.items()}, policy.dtype, extras)
    counts = layout.from_all(len(plan))[:: layout.stage_size]  # of each stage's files
    turn = layout.rank % layout.stage_size
    for first in range(0, len(plan), layout.stage_size):
        own: dict[str, Tensor] = {}
        for index, names in enumerate(plan[first : first + layout.stage_size]):
            for name in filter(tensors.__contains__, names):
                whole = _whole(policy, name, tensors[name])
                if index == turn:
                    own[name] = whole.cpu()
        if first + turn < len(plan):
            stored = file_content(policy.files, plan[first + turn], own.items())
            yield stored, sum(counts[: layout.stage]) + first + turn, sum(counts)


def _merged_files(policy: Network, adapter: dict[str, Tensor], scale: float) -> Iterator[File]:
    layout, files = policy.layout, policy.files
    plan = plan_files(files.shapes, policy.dtype, files.extras)
    for number in range(layout.rank, len(plan), layout.stages * layout.stage_size):
        trained = merged(files, plan[number], adapter, scale, policy.dtype)
        yield file_content(files, plan[number], trained), number, len(plan)


@contextmanager
def _noted(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)


def _raise_together(policy: Network, failures: list[Exception]) -> None:
    messages = [message for part in policy.layout.from_all([repr(error) for error in failures]) for message in part]
    if messages:
        raise failures[0] if failures else OSError(messages[0])


def _stage_tensors(policy: Network) -> dict[str, Tensor]:
    """The first stage also speaks for a vision tower, which it reads from the files that training began with."""
    own = {name.removeprefix("lm."): tensor for name, tensor in policy.tensors().items() if not policy.is_twin(name)}
    if policy.files.vision and policy.layout.is_first and not policy.lora:
        own |= policy.files.read(policy.files.vision)
    return own


def _whole(policy: Network, name: str, tensor: Tensor) -> Tensor:
    """Cast first, so that less is sent. An adapter stays float32, so that merging it rounds only once."""
    cast = tensor.detach().to(policy.dtype if name in policy.files.parameters else tensor.dtype)
    return cast.full_tensor() if isinstance(cast, DTensor) else cast
