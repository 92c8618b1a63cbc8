"""Every use of Ray's private parts. When Ray's version changes, `tests/run/test_ray_internals.py` names what broke.

Ray reads its settings when it is imported, so each function imports it only when it is called.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

# A raylet insists on two agents, for the dashboard and for runtime environments, and dies with them. This one does
# nothing until the raylet's pipe closes. The shell swallows the flags that the raylet adds, and must not stay:
# a raylet that shuts down kills its agent and waits for the agent's children too.
_IDLE_AGENT = '/bin/sh -c "exec cat"'

_HEAD_LEAVES = b"rljob-head-leaves"  # a key in the head's store
_HEAD_SECONDS = 3  # for its answer to a node that is told to stop

NODE_STARTED = b"Ray runtime started"
"""What `ray start --block` prints once its node is up. It gives no other sign."""


def start_embedded(folder: str, **options: Any) -> None:
    """`ray.init` of a new head with its files in `folder`, less the processes that a job never uses."""
    import ray
    from ray._private.node import Node

    with _without_dashboard(), mock.patch.object(Node, "start_monitor"):  # only `ray start` has --no-monitor
        ray.init(address="local", include_dashboard=False, _temp_dir=folder, **options)


def run_command(arguments: list[str], linger: Callable[[Callable[[], bool]], None]) -> None:
    """The `ray` command, less the processes that a job never uses.

    At SIGTERM a node is marked as leaving, and then lives until `linger` returns. That is given a function which says
    whether this is the head of a cluster that has a driver.
    """
    # It can do without Serve, which is half of its start-up.
    sys.modules["ray.serve"] = None  # type: ignore[assignment]
    from ray._private.node import Node
    from ray.scripts.scripts import cli

    if arguments[0] == "start":
        arguments = [*arguments, "--no-monitor"]
    with (
        _without_dashboard(),
        _with_own_sockets(),
        _with_own_drain(linger),
        mock.patch.object(Node, "start_ray_client_server"),
    ):
        cli(arguments, prog_name="ray")


def draining_nodes() -> set[str]:
    """The ids of the nodes that have been told to stop. Ray places nothing new on them."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def is_head_leaving() -> bool:
    """Whether the head has been told to stop."""
    from ray.experimental.internal_kv import _internal_kv_exists

    return _internal_kv_exists(_HEAD_LEAVES)


def set_process_title(title: str) -> None:
    """Ray sets an actor's own title again at its next call."""
    from ray._raylet import setproctitle  # type: ignore[attr-defined]  # its stubs lack it

    setproctitle(title)


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """What is not reserved, by node id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def visible_devices_variable(resource: str) -> str:
    """The environment variable that shows a process its accelerators of this kind, as CUDA_VISIBLE_DEVICES does."""
    from ray._private.accelerators import get_accelerator_manager_for_resource

    return get_accelerator_manager_for_resource(resource).get_visible_accelerator_ids_env_var()


def container_cores() -> int:
    """The machine's cores, or the container's limit."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus(override_docker_cpu_warning=True)


def container_memory_bytes() -> int:
    """The machine's memory, or the container's limit."""
    from ray._common.utils import get_system_memory

    return get_system_memory()


@contextmanager
def _without_dashboard() -> Iterator[None]:
    """Leaves out the API server and the raylet's agents, for which there is no setting.

    Each costs seconds and memory, and some would run any code that they are sent. The API server would also ask the
    cloud's metadata service, even with the dashboard and usage stats off.
    """
    from ray._private import services
    from ray._private.node import Node

    start = services.start_ray_process

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        if kind == "raylet":
            _declare_no_agent_ports(dict(flag.split("=", 1) for flag in command if "=" in flag))
            command = command + [f"--{agent}_agent_command={_IDLE_AGENT}" for agent in ("dashboard", "runtime_env")]
            pipe = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
            options["env_updates"] = (options.get("env_updates") or {}) | pipe
        return start(command, kind, **options)

    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(services, "start_ray_process", start_without_agents),
    ):
        yield


def _declare_no_agent_ports(raylet_flags: dict[str, str]) -> None:
    """A raylet waits for its agents to write their ports, and -1 says that there is none."""
    from ray._raylet import (  # type: ignore[attr-defined]  # its stubs lack them
        DASHBOARD_AGENT_LISTEN_PORT_NAME,
        METRICS_AGENT_PORT_NAME,
        METRICS_EXPORT_PORT_NAME,
        RUNTIME_ENV_AGENT_PORT_NAME,
        persist_port,
    )

    metrics = METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME
    for name in (*metrics, DASHBOARD_AGENT_LISTEN_PORT_NAME, RUNTIME_ENV_AGENT_PORT_NAME):
        persist_port(raylet_flags["--session_dir"], raylet_flags["--node_id"], name, -1)


@contextmanager
def _with_own_drain(linger: Callable[[Callable[[], bool]], None]) -> Iterator[None]:
    """Ray's own wait has one limit for every node, which it also spends on a head that has gone."""
    from ray._private.node import Node
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
    from ray.exceptions import RayError

    def drain(node: Node) -> None:
        def leads_a_driver() -> bool:
            if not node.head:
                return False
            jobs = node.get_gcs_client().get_all_job_info(
                skip_submission_job_info_field=True, skip_is_running_tasks_field=True, timeout=_HEAD_SECONDS
            )
            return not all(job.is_dead for job in jobs.values())

        if "raylet" not in getattr(node, "all_processes", {}):  # it is still starting
            return
        with suppress(RayError):  # with no head, nothing can be saved
            client = node.get_gcs_client()
            if node.head:  # a draining raylet ends once it has no worker, and a driver may be using this one
                client.internal_kv_put(_HEAD_LEAVES, b"1", True, None, timeout=_HEAD_SECONDS)
            else:
                client.drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "SIGTERM", 0, timeout=_HEAD_SECONDS)
            linger(leads_a_driver)

    with mock.patch.object(Node, "_drain_node_before_shutdown", drain):
        yield


@contextmanager
def _with_own_sockets() -> Iterator[None]:
    """Ray takes the first free name for a socket, so two nodes that start at once on one machine take the same."""
    from ray._private.node import Node

    prepare = Node._prepare_socket_file

    def prepare_own(node: Node, path: str, default_prefix: str) -> Any:
        return prepare(node, path, f"{default_prefix[:4]}.{os.getpid()}")  # no longer than Ray's own name

    with mock.patch.object(Node, "_prepare_socket_file", prepare_own):
        yield
