"""Runs users' functions in processes that can be killed, so that none can stall or crash a producer."""

import resource
import sys

GC_THRESHOLD = 100_000
"""Importing torch and transformers makes millions of lasting objects, and a large step brings the driver this many. At
Python's default of 700, searching them for garbage takes a third of the start-up, and grows faster than a step."""


def peak_resident_bytes() -> int:
    """The most host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
