"""One step over the job's named models, whether they share ranks or have pods of their own.

Each model turns the batch into a column, the columns become advantages, and each trained model learns from them.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rljob.core.advantages import ADVANTAGES, assign_token_advantages, episode_advantages
from rljob.core.batching import (
    Batch,
    ForwardResult,
    HeldBatch,
    RankBatch,
    Trace,
    Trajectory,
    rank_batches,
    split_minibatches,
    trajectories_in,
)
from rljob.core.episode import Group
from rljob.core.pictures import Picture, Pictures
from rljob.core.recipe import Recipe, recipe_of
from rljob.core.roles import learning_roles, models_of, needs_frozen_tower, trainer_roles
from rljob.core.staleness import without_stale_tokens
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.roles import CONSUMER, VISION


class TrainerGroup(Protocol):
    """The ranks of one role, each with a `Trainer`. A call takes a batch for each rank, and has a result for each."""

    async def hold(self, batches: Sequence[RankBatch]) -> None:
        """Has the ranks keep a later step's batches. It needs no collective, and so may overlap any other call."""

    async def forward(self, batches: Sequence[Batch]) -> list[ForwardResult]: ...

    async def train(self, batches: Sequence[Batch]) -> list[Stats]: ...


class ImageEncoders(Protocol):
    """The ranks that hold the frozen vision tower: those of its own role, or the consumers'."""

    async def encode(self, files: Sequence[Sequence[bytes]]) -> list[list[NDArray]]:
        """Takes each rank's image files, and returns their features."""


@dataclass
class PackedStep:
    """A step's groups as each role's batches, which hold the same trajectories."""

    trajectories: list[Trajectory]  # in the order of their indices
    batches: dict[str, list[RankBatch]]
    stats: Stats
    is_held: bool = False  # whether the ranks have their batches

    def for_ranks(self, role: str, total_steps: int) -> Sequence[Batch]:
        """What the role's ranks have yet to be sent."""
        batches = self.batches[role]
        if not self.is_held:
            return batches
        held = {}  # equal ones stay one object
        for key, batch in {id(batch): batch for batch in batches}.items():
            columns = {each.index: each.columns for each in batch.trajectories if each.columns}
            held[key] = HeldBatch(batch.step, total_steps, columns)
        return [held[id(batch)] for batch in batches]


async def train_step(
    groups: Sequence[Group],
    spec: Spec,
    trainers: Mapping[str, TrainerGroup],
    encoders: ImageEncoders | None,
    step: int,
    total_steps: int,
    run_url: str | None = None,
) -> Stats:
    """Trains on a step's groups. `trainers` are by role."""
    packed = await pack_step(groups, spec, encoders, step, total_steps, run_url, rooms={})
    return await train_packed(packed, spec, trainers, total_steps)


async def pack_step(
    groups: Sequence[Group],
    spec: Spec,
    encoders: ImageEncoders | None,
    step: int,
    total_steps: int,
    run_url: str | None,
    rooms: Mapping[str, float],
    oldest_version: int = 0,
) -> PackedStep:
    """Does all of a step that needs no trained weights.

    `rooms` are for the roles that have run out of memory. Tokens from before `oldest_version` get no loss.
    """
    stats = Stats()
    images = await _encode_images(groups, spec, encoders, stats)
    trace = _trace(spec, step, run_url)
    trajectories, batches = await asyncio.to_thread(
        plan_step, groups, spec, images, step, total_steps, trace, stats, oldest_version
    )
    for role, room in rooms.items():
        limited = {id(batch): replace(batch, room=room) for batch in batches[role]}
        batches[role] = [limited[id(batch)] for batch in batches[role]]
    return PackedStep(trajectories, batches, stats)


async def train_packed(packed: PackedStep, spec: Spec, trainers: Mapping[str, TrainerGroup], total_steps: int) -> Stats:
    """Runs the models' forward passes, turns their columns into advantages, and has each trained model learn."""
    stats = packed.stats
    recipe = recipe_of(spec)
    kl_coefficient = 0.0
    has_several_updates = len(packed.batches[CONSUMER][0].minibatches) * recipe.passes > 1
    # A lone policy's only update needs no column, and cross-entropy never does.
    if (len(models_of(spec)) > 1 or has_several_updates) and not recipe.is_supervised:
        passes = [trainers[role].forward(packed.for_ranks(role, total_steps)) for role in packed.batches]
        results = await asyncio.gather(*passes)
        packed.is_held = True
        kl_coefficient = results[0][0].kl_coefficient
        for result in (result for own in results for result in own):
            stats.merge(result.stats)
            for index, columns in result.columns.items():
                packed.trajectories[index].columns |= columns

    if recipe.assigns_credit or recipe.advantage.whiten:
        await asyncio.to_thread(_assign_advantages, packed.trajectories, recipe, kl_coefficient)

    updates = [trainers[role].train(packed.for_ranks(role, total_steps)) for role in learning_roles(spec)]
    for own in await asyncio.gather(*updates):
        for rank_stats in own:
            stats.merge(rank_stats)
    return stats


def plan_step(
    groups: Sequence[Group],
    spec: Spec,
    images: Mapping[int, Pictures],
    step: int,
    total_steps: int,
    trace: Trace | None,
    stats: Stats,
    oldest_version: int = 0,
) -> tuple[list[Trajectory], dict[str, list[RankBatch]]]:
    """The step's trajectories, in the order of their indices, and each role's batches, which hold the same objects."""
    advantages = episode_advantages(groups, recipe_of(spec), spec.rollout.max_new_tokens, stats)
    groups = [without_stale_tokens(group, oldest_version) for group in groups]  # after the lengths were judged
    minibatches = split_minibatches(groups, advantages, images, spec)
    trees = [tree for trees in minibatches for tree in trees]
    if not spec.is_supervised:
        stats.total("groups/no_advantage", [not tree.has_advantage and not spec.teacher for tree in trees])
    batches = {}
    for name, role in trainer_roles(spec).items():
        own_trace = trace if name in learning_roles(spec) else None  # other pods cannot write to the run folder
        batches[name] = rank_batches(minibatches, spec, role, step, total_steps, own_trace)
    return trajectories_in(trees), batches


def _assign_advantages(trajectories: list[Trajectory], recipe: Recipe, kl_coefficient: float) -> None:
    for each in trajectories:
        each.columns[ADVANTAGES] = np.broadcast_to(each.constants[ADVANTAGES], each.length)
    assign_token_advantages([each.columns for each in trajectories], recipe, kl_coefficient)


async def _encode_images(
    groups: Sequence[Group], spec: Spec, encoders: ImageEncoders | None, stats: Stats
) -> dict[int, Pictures]:
    """Each group's images, by its index, as trainers need them. Every pass can use the frozen tower's features."""
    images = {index: group.images for index, group in enumerate(groups) if group.images}
    if not images or not needs_frozen_tower(spec):
        return images
    assert encoders
    pictures = [picture for own in images.values() for picture in own.values()]
    ranks = spec.worker_roles.get(VISION, spec.consumers).ranks
    by_rank = [pictures[rank::ranks] for rank in range(ranks)]
    with stats.phase("encode"):
        results = await encoders.encode([[picture.file for picture in own] for own in by_rank])
    stats.total("images/encoded", len(pictures))
    encoded: dict[Picture, Picture] = {}
    for picture, features in zip(chain(*by_rank), chain(*results), strict=True):
        encoded[picture] = replace(picture, file=picture.file if spec.trains_tower else b"", features=features)
    return {index: {id: encoded[picture] for id, picture in own.items()} for index, own in images.items()}


def _trace(spec: Spec, step: int, run_url: str | None) -> Trace | None:
    profile = step in spec.tracking.trace.profile_steps
    tensors = step in spec.tracking.trace.tensor_steps
    return Trace(f"{run_url}/traces/step-{step}", profile, tensors) if run_url and (profile or tensors) else None
