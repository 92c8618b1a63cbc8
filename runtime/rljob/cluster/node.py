"""`python -m rljob.cluster.node start ...` is `ray start`, less the processes that a job never uses.

With no arguments it takes those that KubeRay has worked out for the pod.
"""

import os
import resource
import shlex
import sys
from contextlib import suppress

from rljob.cluster.ray_internals import run_command


def _pod_arguments() -> list[str]:
    """KubeRay's arguments, and the pod's name for the node. On the host's network, the host name is the machine's."""
    arguments = shlex.split(os.environ["KUBERAY_GEN_RAY_START_CMD"])[1:]
    return [*arguments, f"--node-name={os.environ['RAY_CLOUD_INSTANCE_ID']}"]


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a node has sockets to every other, and a container may start with 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    run_command(sys.argv[1:] or _pod_arguments())


if __name__ == "__main__":
    main()
