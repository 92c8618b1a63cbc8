"""Placement: which nodes the workers go to, and with which accelerators and how many threads."""

import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import compress, filterfalse
from typing import Any

import ray

from rljob.cluster.ray_internals import container_cores, draining_nodes, free_resources_by_node
from rljob.errors import UserError
from rljob.processes.heartbeat import WorkerProcess
from rljob.processes.pool import cores
from rljob_api.driver import role_resource
from rljob_api.job import Spec, role_field
from rljob_api.roles import PRODUCER

ROOM_SECONDS = 30
CONNECT_SECONDS = 3
GIVE_UP_SECONDS = 70  # that a head with Ray's own settings takes over a silent node


@dataclass(frozen=True)
class Slot:
    """Room for one producer. When a producer dies, the next one takes its slot."""

    node: str | None  # None leaves the choice to Ray
    index: int
    accelerator: str = ""
    threads: int = 0  # 0 where it shares its machine
    pod: str = ""
    env: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class DeviceInfo:
    """Where an actor runs."""

    node: str
    devices: dict[str, str]  # the variable that shows a worker its accelerators, and its value
    process: WorkerProcess | None = None


@dataclass(frozen=True)
class Placement:
    """What a job's roles ask of the Ray cluster as it is now. The methods ask the head, so they block."""

    spec: Spec
    embedded: bool
    managed: bool  # the operator has made pods for each role, and marked them with a Ray resource
    _lost: dict[str, float] = field(default_factory=dict, init=False)  # nodes, and when we last found them dead

    def slots(self) -> set[Slot]:
        """The producers' slots."""
        nodes = _live_nodes()
        if not self.managed:
            return {Slot(None, index, _accelerator(nodes)) for index in range(_engines(self.spec))}
        slots = set()
        for node in nodes:
            count = int(node["Resources"].get(role_resource(PRODUCER), 0))
            for index in range(count):
                slots.add(Slot(node["NodeID"], index, _accelerator([node]), _threads(node, count), node["NodeName"]))
        return slots

    def producer_resources(self, slot: Slot) -> dict[str, float]:
        producers = self.spec.producers
        if producers.colocate:  # the ranks hold the accelerators
            return {}
        resources: dict[str, float] = {slot.accelerator: producers.parallelism.tensor} if producers.gpus else {}
        return resources | ({role_resource(PRODUCER): 1} if self.managed else {})

    def rank_resources(self, role: str) -> tuple[dict[str, float], int] | None:
        """What each of a role's ranks holds, and its threads. None until one of its pods is there to be looked at."""
        pods = self.spec.worker_roles[role]
        mark = role_resource(role)
        nodes = [node for node in _live_nodes() if not self.managed or mark in node["Resources"]]
        if not nodes:
            return None
        resources: dict[str, float] = {_accelerator(nodes): 1} if pods.gpus else {}
        if self.managed:
            return resources | {mark: 1}, _threads(nodes[0], pods.ranks_per_pod)
        return resources, self.shared_threads(pods.ranks)

    def chosen_nodes(self) -> dict[str, list[str]]:
        """A node for each pod of each role, where roles share nodes. Ray's own choice could leave one with no room."""
        if self.embedded or self.managed:
            return {}
        nodes = _live_nodes()
        kind = _accelerator(nodes)
        free = free_resources_by_node()
        # Where other jobs are in the way, we wait for them.
        for resources in ([free.get(node["NodeID"], {}) for node in nodes], [node["Resources"] for node in nodes]):
            found = pack_pods(self.spec, [int(each.get(kind, 0)) for each in resources])
            if not isinstance(found, str):
                return {role: [nodes[index]["NodeID"] for index in indices] for role, indices in found.items()}
        return {}

    def nodes_for(self, pod: Mapping[str, float]) -> list[str]:
        """A node's id for each time that it could hold these resources, were it empty."""
        nodes = sorted(filterfalse(self._seems_lost, _live_nodes()), key=lambda node: node["NodeName"])
        counts = (min(int(node["Resources"].get(name, 0) // pod[name]) for name in pod) for node in nodes)
        return [node["NodeID"] for node, count in zip(nodes, counts, strict=True) for _ in range(count)]

    def may_choose_a_lost_node(self) -> bool:
        """Whether Ray, left to choose, could still place a worker on a node that we have found dead."""
        return bool(self._lost) and not self.managed and any(map(self._seems_lost, _live_nodes()))

    def pod_of(self, node_id: str) -> str:
        """The name of a node's pod, alive or not. Empty where there are no pods."""
        return next((node["NodeName"] for node in ray.nodes() if self.managed and node["NodeID"] == node_id), "")

    def lost_nodes(self, node_ids: Set[str]) -> set[str]:
        """Those that are dead. The head takes seconds to be sure, so we try to connect to them ourselves."""
        if self.embedded:
            return set()
        alive = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] in node_ids]
        with ThreadPoolExecutor(64) as threads:
            lost = set(node_ids) - {node["NodeID"] for node in compress(alive, threads.map(_answers, alive))}
        self._lost.update(dict.fromkeys(lost, time.monotonic()))
        return lost

    def shared_threads(self, workers_of_role: int) -> int:
        """Each worker's threads where roles share machines. A role may use all cores, since the other often waits."""
        if self.embedded:
            return max(1, min(cores(), container_cores()) // workers_of_role)
        counts = [node["Resources"]["CPU"] for node in _live_nodes() if node["Resources"].get("CPU")] or [1]
        return max(1, int(min(min(counts), sum(counts) // workers_of_role)))

    def _seems_lost(self, node: dict[str, Any]) -> bool:
        """If the head still lists it after its own checks, we were wrong."""
        found = self._lost.get(node["NodeID"])
        return found is not None and time.monotonic() < found + GIVE_UP_SECONDS


def in_device_order(ranks: Sequence[DeviceInfo]) -> list[int]:
    """Which actor takes each rank, so that a node's ranks go in the order of its accelerators and stay on that node.

    Ray promises no order. NCCL's NVLS collectives place data by it, and neighbours may share a faster link.
    """

    def device(actor: int) -> list[int]:
        ids = ",".join(ranks[actor].devices.values()).split(",")
        return [int(each) for each in ids if each.isdecimal()]  # a UUID tells no order

    waiting: defaultdict[str, list[int]] = defaultdict(list)
    for actor in sorted(range(len(ranks)), key=device):
        waiting[ranks[actor].node].append(actor)
    return [waiting[rank.node].pop(0) for rank in ranks]


def colocated_slots(spec: Spec, ranks: Sequence[DeviceInfo], threads: int) -> set[Slot]:
    """A slot for an engine on the accelerators of every few ranks. `threads` is each rank's."""
    size = spec.producers.parallelism.tensor
    slots: set[Slot] = set()
    for index in range(len(ranks) // size):
        own = ranks[index * size : (index + 1) * size]
        env = tuple((name, ",".join(rank.devices[name] for rank in own)) for name in own[0].devices)
        node = own[0].node
        # Counted within the node, so that the slot stays the same when another node is replaced.
        slots.add(Slot(node, sum(slot.node == node for slot in slots), threads=threads * size, env=env))
    return slots


def pack_pods(spec: Spec, accelerators: Sequence[int]) -> dict[str, list[int]] | str:
    """Best-fit packing onto nodes with these many accelerators: a node for each role's pods, or what is missing."""
    demands = {role: (pods.replicas, pods.gpus) for role, pods in spec.worker_roles.items() if pods.gpus}
    if PRODUCER in demands:
        demands[PRODUCER] = _engines(spec), spec.producers.parallelism.tensor
    free = list(accelerators)
    nodes: dict[str, list[int]] = {role: [] for role in demands}
    for role, (count, size) in sorted(demands.items(), key=lambda demand: -demand[1][1]):
        for placed in range(count):
            roomy = [node for node, left in enumerate(free) if left >= size]
            if not roomy:
                name = "producers' engines" if role == PRODUCER else role_field(role)
                return (
                    f"{count} {name} need {size} accelerators each, on one node, and only {placed} fit. "
                    f"The cluster's nodes have {', '.join(map(str, filter(None, accelerators))) or 'none'}"
                )
            node = min(roomy, key=free.__getitem__)
            nodes[role].append(node)
            free[node] -= size
    return nodes


def check_room(spec: Spec) -> None:
    """Refuses a job that does not fit a cluster which is not ours. One that is still starting gets some time."""
    deadline = time.monotonic() + ROOM_SECONDS
    while True:
        nodes = _live_nodes()
        counts = [int(node["Resources"].get(_accelerator(nodes), 0)) for node in nodes]
        missing = pack_pods(spec, counts)
        if not isinstance(missing, str):
            return
        if time.monotonic() > deadline:
            raise UserError(f"{missing}. Add nodes, or lower the roles' `replicas` or `gpus`.")
        time.sleep(1)


def _engines(spec: Spec) -> int:
    return spec.engine_pods.replicas * spec.engines_per_pod


def _live_nodes() -> list[dict[str, Any]]:
    """Those that can take a worker."""
    leaving = draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]


def _answers(node: dict[str, Any]) -> bool:
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _accelerator(nodes: list[dict[str, Any]]) -> str:
    return "NPU" if any("NPU" in node["Resources"] for node in nodes) else "GPU"


def _threads(node: dict[str, Any], workers: int) -> int:
    return max(1, int(node["Resources"].get("CPU", 1)) // workers)
