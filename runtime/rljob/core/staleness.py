"""`rollout.whenStale: mask`: takes the tokens that are past the staleness bound out of the loss mask."""

from dataclasses import replace

from rljob.core.episode import LOSS_MASK, VERSIONS, Group, Node


def without_stale_tokens(group: Group, oldest: int) -> Group:
    """The group with no loss on tokens of versions before `oldest`. The model still reads them."""
    if not oldest or min(group.versions) >= oldest:
        return group
    episodes = [replace(each, nodes=[_masked(node, oldest) for node in each.nodes]) for each in group.episodes]
    return replace(group, episodes=episodes)


def stale_tokens(group: Group, oldest: int) -> int:
    """How many of the group's tokens that takes out."""
    kept = without_stale_tokens(group, oldest)
    return sum(before.length - after.length for before, after in zip(group.episodes, kept.episodes, strict=True))


def _masked(node: Node, oldest: int) -> Node:
    mask = node.columns[LOSS_MASK] & (node.columns[VERSIONS] >= oldest)
    return replace(node, columns=node.columns | {LOSS_MASK: mask})
