"""One step, over the consumers and whichever roles have pods of their own. It runs in the driver."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from rljob.core.batching import Scores, Share, Trace, plan_updates, shares_for
from rljob.core.episode import Group
from rljob.core.roles import Part, own_pods
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.roles import VISION


class Ranks(Protocol):
    """The workers of one role: a `Trainer` in each, or an `ImageEncoder`."""

    async def call(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        """Calls the method on every rank at once, each with its own arguments. The results are in the ranks' order."""


@dataclass(frozen=True)
class Workers:
    """A role that is None lives in the consumers' processes, if the job needs it at all."""

    consumers: Ranks
    reference: Ranks | None = None
    critic: Ranks | None = None
    encoder: Ranks | None = None


async def train_step(
    groups: Sequence[Group], spec: Spec, workers: Workers, step: int, total_steps: int, run_url: str | None = None
) -> Stats:
    stats = Stats()
    embeddings = await _encode(groups, spec, workers, stats)
    chosen = step in spec.tracking.trace.profile_steps, step in spec.tracking.trace.tensor_steps
    trace = Trace(f"{run_url}/traces/step-{step}", *chosen) if run_url and any(chosen) else None
    shares = await asyncio.to_thread(_share_out, groups, spec, embeddings, trace, stats)
    if len(shares) == 1:
        results = await workers.consumers.call("train", [(share, step, total_steps) for share in shares["policy"]])
    else:
        results = await _train_apart(workers, shares, step, total_steps)
    for result in results:
        stats.merge(result)
    return stats


async def _encode(groups: Sequence[Group], spec: Spec, workers: Workers, stats: Stats) -> dict[int, NDArray]:
    """The embeddings of each group's images. The tower is frozen, so every pass of every role can use them."""
    indices = [index for index, group in enumerate(groups) if group.images]
    if not indices:
        return {}
    ranks = spec.worker_roles.get(VISION, spec.consumers).ranks
    turns = [indices[rank::ranks] for rank in range(ranks)]
    arguments = [([groups[index].images for index in turn],) for turn in turns]
    with stats.phase("encode"):
        results = await (workers.encoder or workers.consumers).call("encode", arguments)
    stats.total("images/encoded", [len(groups[index].images) for index in indices])
    return {index: each for pair in zip(turns, results, strict=True) for index, each in zip(*pair, strict=True)}


def _share_out(
    groups: Sequence[Group], spec: Spec, embeddings: dict[int, NDArray], trace: Trace | None, stats: Stats
) -> dict[Part, list[Share]]:
    updates, shares = plan_updates(groups, spec, embeddings, stats), {}
    for part, role in own_pods(spec).items():
        own_trace = None if part == "reference" else trace  # its pods cannot write to the run folder
        shares[part] = shares_for(updates, spec, role, own_trace)
    return shares


async def _train_apart(workers: Workers, shares: dict[Part, list[Share]], step: int, total_steps: int) -> list[Stats]:
    """All measure at once, the policy turns that into advantages and returns, and all update at once."""
    ranks = {"policy": workers.consumers, "reference": workers.reference, "critic": workers.critic}

    async def call(part: Part, method: str, arguments: list[tuple]) -> list[Any]:
        role = ranks[part]
        assert role
        return await role.call(method, arguments)

    measuring = (call(part, "measure", [(share,) for share in own]) for part, own in shares.items())
    measured = [scores for results in await asyncio.gather(*measuring) for scores in results]
    returns = await call("policy", "assess", [(scores,) for scores in _routed(measured, shares["policy"])])

    def update(part: Part) -> Any:
        routed = _routed(returns if part == "critic" else [], shares[part])
        return call(part, "update", [(scores, step, total_steps) for scores in routed])

    return [stats for results in await asyncio.gather(*map(update, shares)) for stats in results]


def _routed(results: list[Scores], shares: list[Share]) -> list[Scores]:
    """For each share, the scores of its own episodes."""
    scores = {key: values for result in results for key, values in result.items()}
    names = {name for name, _ in scores}
    numbers = ([branch.number for tree in share.trees() for branch in tree.branches] for share in shares)
    return [{(name, number): scores[name, number] for name in names for number in own} for own in numbers]
