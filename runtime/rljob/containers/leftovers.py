"""The processes that an agent leaves behind, which could tamper with its tests or forge their result.

Tests may also need one of them, such as a server that the agent was told to start. So by default they all stay if one
listens for connections, and are all killed otherwise.
"""

import functools
import logging
from collections.abc import Collection

from rljob.containers.handle import ContainerFailed
from rljob.containers.shell import Shell
from rljob_api.container import FIRST_PROCESS_MARK

log = logging.getLogger(__name__)

_SURVEY = "cat /proc/1/cmdline; echo; cd /proc/net && cat tcp tcp6 udp udp6 unix"
_TCP_LISTENING = "0A"
_UDP_UNCONNECTED = "07"
_UNIX_LISTENING = "00010000"


async def kill_leftovers(shell: Shell, spares_servers: bool, own_ports: Collection[int]) -> None:
    """Kills every process but the container's first. `own_ports` are our tunnels'. Raises ContainerFailed."""
    _, survey = await shell.script(_SURVEY)
    first_process, has_answered, sockets = survey.partition("\n")
    if not has_answered:
        raise ContainerFailed("the container did not answer when the agent had finished")
    if FIRST_PROCESS_MARK not in first_process:  # then `kill -1` would reach processes that are not the episode's
        cause = "the container has no process namespace of its own, so what an agent leaves running is not killed"
        if not spares_servers:
            raise ContainerFailed(f"keepProcesses is false, but {cause}. Leave it out", is_lasting=True)
        _warn(cause)
    elif not (spares_servers and has_server(sockets, own_ports)):
        _, said = await shell.script("kill -9 -1; echo killed")
        if said != "killed\n":
            raise ContainerFailed("the processes that the agent has left could not be killed")


def has_server(sockets: str, own_ports: Collection[int]) -> bool:
    """Whether these tables of `/proc/net` have a socket that waits for clients."""
    for line in sockets.splitlines():
        match line.split():
            case [_, address, _, state, *_] if state in (_TCP_LISTENING, _UDP_UNCONNECTED):
                if not any(address.endswith(f":{port:04X}") for port in own_ports):
                    return True
            case [_, _, _, flags, *_] if flags == _UNIX_LISTENING:
                return True
    return False


@functools.cache
def _warn(cause: str) -> None:
    log.warning("Rewards can be tampered with: %s.", cause)
