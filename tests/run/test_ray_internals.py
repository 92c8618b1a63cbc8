"""What we assume of Ray's private parts, one case each, so that a new version of Ray names what it broke."""

import ast
import inspect
import pkgutil
from pathlib import Path

import psutil
import pytest

import rljob
from rljob.cluster import ray_internals
from rljob.cluster.node import HEALTH_CHECKS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from Ray Serve, which its command imports

PACKAGE = Path(rljob.__file__).parent
NODE = "ray._private.node:Node"
PUBLIC_MODULES = {"ray", "ray.exceptions", "ray.util", "ray.util.scheduling_strategies"}


def ray_imports(path):
    """As `module:name`, or `module:` for a whole one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (f"{each.name}:" for each in node.names if each.name.partition(".")[0] == "ray")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "ray":
            yield from (f"{node.module}:{each.name}" for each in node.names)


@pytest.mark.parametrize("name", sorted(set(ray_imports(Path(ray_internals.__file__)))))
def test_what_we_import_exists(name):
    assert pkgutil.resolve_name(name.replace(":", ".").rstrip("."))


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        ("ray._private.services:start_ray_process", ["command", "process_type"]),
        (f"{NODE}._prepare_socket_file", ["self", "socket_path", "default_prefix"]),
    ],
)
def test_what_we_wrap_begins_with_these_parameters(function, parameters):
    assert list(inspect.signature(pkgutil.resolve_name(function)).parameters)[: len(parameters)] == parameters


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (f"{NODE}.start_head_processes", "self.start_monitor("),
        (f"{NODE}.start_head_processes", "self.start_api_server("),
        (f"{NODE}.start_head_processes", "self.start_ray_client_server("),
        (f"{NODE}.start_head_processes", "no_monitor"),
        (f"{NODE}.__init__", "self._prepare_socket_file("),
        ("ray._private.services:start_ray_process", "env_updates"),
        ("ray._private.services:start_raylet", "start_ray_process("),
        ("ray._private.services:start_raylet", "--session_dir="),
        ("ray._private.services:start_raylet", "--node_id="),
        ("ray._private.services:start_raylet", "--dashboard_agent_command="),
        ("ray._private.services:start_raylet", "--runtime_env_agent_command="),
        (f"{NODE}._register_shutdown_hooks", "self._drain_node_before_shutdown("),
        (f"{NODE}._drain_node_before_shutdown", "self.get_gcs_client().drain_node("),
        ("ray._private.state:GlobalState.get_draining_nodes", "accessor"),
        ("ray:init", '"_temp_dir"'),
        ("ray.scripts.scripts:start.callback", '"--no-monitor"'),
        ("ray.scripts.scripts:start.callback", ray_internals.NODE_STARTED.decode()),
    ],
)
def test_what_we_patch_is_still_on_rays_path(function, text):
    assert text in inspect.getsource(pkgutil.resolve_name(function))


def test_the_raylet_can_still_follow_its_agents_by_a_pipe():
    raylet = Path(pkgutil.resolve_name("ray._private.services:RAYLET_EXECUTABLE"))
    assert b"enable_pipe_based_agent_to_parent_health_check" in raylet.read_bytes()


def test_the_head_still_checks_its_nodes_by_these_settings():
    head = Path(pkgutil.resolve_name("ray._private.services:GCS_SERVER_EXECUTABLE")).read_bytes()
    assert [name for name in HEALTH_CHECKS if name.removeprefix("RAY_").encode() not in head] == []


def test_ray_tells_the_machines_limits_and_the_devices_variables():
    assert 1 <= ray_internals.container_cores() <= psutil.cpu_count()
    assert 2**28 < ray_internals.container_memory_bytes() <= psutil.virtual_memory().total
    assert ray_internals.visible_devices_variable("GPU") == "CUDA_VISIBLE_DEVICES"
    assert ray_internals.visible_devices_variable("NPU") == "ASCEND_RT_VISIBLE_DEVICES"


def private_uses(path):
    for name in ray_imports(path):
        module, _, member = name.partition(":")
        if module not in PUBLIC_MODULES or member.startswith("_"):
            yield name
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and ast.unparse(node).startswith("ray."):
            yield ast.unparse(node)
        if isinstance(node, ast.keyword) and (node.arg or "").startswith("_"):
            yield node.arg


def test_no_other_module_uses_rays_private_parts():
    """The import contracts keep Ray itself inside this package."""
    found = {path.name: uses for path in (PACKAGE / "cluster").rglob("*.py") if (uses := list(private_uses(path)))}
    assert found.pop("ray_internals.py") and not found
