"""How ranks agree that they have all failed. No collective can tell them, as some may still wait in another."""

import zlib
from datetime import timedelta

import torch.distributed as dist

from rljob.errors import first_line

PATIENCE = timedelta(seconds=120)  # for the slowest rank to reach the same error, which may have been compiling


def is_met_by_all(error: Exception) -> bool:
    """Whether every rank calls this with the same error. It waits for them, in the store of their process group."""
    assert dist.group.WORLD
    store = dist.group.WORLD.get_group_store()
    key = f"errors/{zlib.crc32(first_line(error).encode())}"
    earlier, place = divmod(store.add(key, 1) - 1, dist.get_world_size())  # times that all have met it before
    if place == dist.get_world_size() - 1:
        store.set(f"{key}/{earlier}", "")
    try:
        store.wait([f"{key}/{earlier}"], PATIENCE)
    except RuntimeError:  # a time-out, for which each kind of store has its own type
        return False
    return True
