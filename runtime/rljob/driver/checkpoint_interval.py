"""How often to checkpoint where `checkpoint.everySeconds` does not say."""

import statistics
from collections.abc import Sequence

SHARE = 0.01  # of the time, that training may pause for checkpoints
SHORTEST_SECONDS = 120.0
LONGEST_SECONDS = 900.0
MEASURED_SAVES = 3  # one alone may be slow, as is the first, which pins its memory


def interval_seconds(pauses: Sequence[float]) -> float:
    """The time from one save to the next, given how long training paused for each so far."""
    if not pauses:
        return SHORTEST_SECONDS
    pause = statistics.median_low(pauses[-MEASURED_SAVES:])
    return min(max(pause / SHARE, SHORTEST_SECONDS), LONGEST_SECONDS)
