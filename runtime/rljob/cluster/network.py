"""A rank's network: the interface of its collectives, locked memory for RDMA, and the transport that NCCL chose."""

import logging
import os
import re
import resource
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.filesize import decimal

log = logging.getLogger(__name__)

POD_DEVICES = Path("/dev/infiniband")  # those that a device plugin has given this pod
NODE_DEVICES = Path("/sys/class/infiniband")  # the node's, which a pod sees even if it was given none
SMALL_LIMIT_BYTES = 2**30  # containers commonly start with 64 KiB or 8 MiB
SOCKETS = "Socket"  # NCCL's name for TCP

_CAP_IPC_LOCK = 1 << 14
_CHOICE = re.compile(r"NCCL INFO Using network (.+)")


@dataclass(frozen=True)
class Transport:
    """How one rank reaches other pods."""

    name: str  # NCCL's: `IB` for InfiniBand and RoCE, `Socket`, or a plugin's. Empty if it has not said
    interface: str
    node_has_rdma: bool
    pod_has_rdma: bool


class RankNetwork:
    """Sets a rank's process up for its collectives. Gloo and NCCL read the environment once, so this comes first."""

    def __init__(self, address: str, uses_nccl_between_pods: bool) -> None:
        """`address` is the one by which Ray knows this node."""
        _choose_interface(address)
        _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        # It has no name, since a rank is ended by a kill and could not remove it.
        self._nccl_log = tempfile.TemporaryFile("r", errors="replace")  # noqa: SIM115
        if not uses_nccl_between_pods:
            return
        _warn_of_locked_memory(most)
        # NCCL tells its choice only in its log. A user who has asked for that log keeps it.
        if os.environ.get("NCCL_DEBUG", "").upper() in ("", "VERSION"):
            path = f"/proc/{os.getpid()}/fd/{self._nccl_log.fileno()}"
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=path)

    def transport(self) -> Transport:
        """NCCL chooses at the first collective."""
        self._nccl_log.seek(0)
        choice = _CHOICE.search(self._nccl_log.read())
        return Transport(
            name=choice[1].strip() if choice else "",
            interface=os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("="),
            node_has_rdma=_has_entries(NODE_DEVICES),
            pod_has_rdma=_has_entries(POD_DEVICES),
        )


def log_transports(role: str, ranks: Sequence[Transport]) -> None:
    """Tells, in the driver's log, what a role's ranks use between their pods."""
    chosen = Counter(rank.name for rank in ranks if rank.name)
    if not chosen:
        return
    names = " and ".join(f"{name} on {count} of {len(ranks)} ranks" for name, count in chosen.most_common())
    interfaces = ", ".join(sorted({rank.interface for rank in ranks}))
    log.info("NCCL's network between the %s pods is %s. Its sockets are on %s.", role, names, interfaces)
    slowed = [rank for rank in ranks if rank.name == SOCKETS and (rank.node_has_rdma or rank.pod_has_rdma)]
    if not slowed:
        return
    if all(rank.pod_has_rdma for rank in slowed):
        remedy = "The pods have the devices, but NCCL found none that it can use. NCCL_DEBUG=INFO in env shows why"
    else:
        remedy = f"The pods have no {POD_DEVICES}. Add the RDMA device plugin's resource to their limits"
    log.warning(
        "The %s pods train over TCP, although their nodes have RDMA devices. %s (docs/networking.md).", role, remedy
    )


def _choose_interface(address: str) -> None:
    """Gloo would go by the host's name, which often resolves to loopback. NCCL would take a network plugin's too."""
    for interface, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", ""):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without the sign, eth1 matches eth10 too


def _warn_of_locked_memory(limit: int) -> None:
    if not _has_entries(POD_DEVICES) or not 0 <= limit < SMALL_LIMIT_BYTES or _may_lock_any_amount():
        return
    log.warning(
        "This pod has RDMA devices, but may lock only %s of memory, so NCCL may fail to register its buffers. "
        "Set LimitMEMLOCK=infinity on the node's container runtime. IPC_LOCK helps only a container that runs as root "
        "(docs/networking.md).",
        decimal(limit),
    )


def _may_lock_any_amount() -> bool:
    """Whether the capability is effective. A process that is not root loses one that its container was given."""
    effective = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return bool(effective and int(effective[1], 16) & _CAP_IPC_LOCK)


def _has_entries(folder: Path) -> bool:
    return any(folder.glob("*"))
