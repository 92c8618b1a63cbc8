"""`python -m rljob.cluster.node start ...` is `ray start`, less the processes that a job never uses.

With no arguments it takes those that KubeRay has worked out for the pod. At SIGTERM the node stays for as long as
the driver needs it to save a checkpoint, and no longer.
"""

import os
import resource
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from rljob.cluster.ray_internals import run_command

PRODUCER_SECONDS = 5  # for the driver to see the drain, and so not take a producer's end for a death
_POLL_SECONDS = 0.2
_TRAINERS = ("ray::ConsumerActor", "ray::EncoderActor")  # the titles that Ray gives these actors' processes
_PRODUCERS = ("ray::ProducerActor",)
# The head gives a node up after 3 s if it refuses connections, and 15 s if it is silent. Ray would take 15 s and 65 s.
HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
}


def _runs(titles: tuple[str, ...]) -> bool:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(titles):
                return True
    return False


def _linger(leads_a_driver: Callable[[], bool]) -> None:
    """The driver ends a draining node's workers once it has saved. They also end with the driver, or with the head."""
    deadline = time.monotonic() + PRODUCER_SECONDS
    while leads_a_driver() or _runs(_TRAINERS) or (time.monotonic() < deadline and _runs(_PRODUCERS)):
        time.sleep(_POLL_SECONDS)


def _pod_arguments() -> list[str]:
    """KubeRay's arguments, and the pod's name for the node. On the host's network, the host name is the machine's."""
    arguments = shlex.split(os.environ["KUBERAY_GEN_RAY_START_CMD"])[1:]
    return [*arguments, f"--node-name={os.environ['RAY_CLOUD_INSTANCE_ID']}"]


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a node has sockets to every other, and a container may start with 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    os.environ.update(HEALTH_CHECKS | dict(os.environ))
    run_command(sys.argv[1:] or _pod_arguments(), _linger)


if __name__ == "__main__":
    main()
