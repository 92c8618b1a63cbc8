"""A rank's network, with made-up devices. NCCL starts without a GPU, but gets no further than its bootstrap."""

import json
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from rljob.cluster import network
from rljob.cluster.network import RankNetwork, Transport, log_transports

RANK = """
import ctypes, json, logging, os, resource, sys
from pathlib import Path
from rljob.cluster import network

logging.basicConfig()
devices, hard, user, library = json.loads(sys.argv[1])
resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, hard))
network.POD_DEVICES = Path(devices)
if user is not None:
    os.setuid(user)
rank = network.RankNetwork("127.0.0.1", uses_nccl_between_pods=True)
if library:
    os.environ["NCCL_DEBUG_SUBSYS"] += ",BOOTSTRAP"
    ctypes.CDLL(library).ncclGetUniqueId(ctypes.create_string_buffer(128))
    print(Path(os.environ["NCCL_DEBUG_FILE"]).read_text())
print(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])
"""
SMALL = 2**16


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "GLOO_"))}
    monkeypatch.setattr(os, "environ", kept)


def start_rank(devices, user=None, library=None):
    command = [sys.executable, "-c", RANK, json.dumps([str(devices), SMALL, user, library])]
    return subprocess.run(command, env=os.environ, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("devices", ["/dev", "/nowhere"])  # any folder with entries stands for the devices
def test_a_rank_raises_its_limit_and_warns_if_rdma_needs_more(devices):
    rank = start_rank(devices, user=1000 if os.getuid() == 0 else None)
    assert int(rank.stdout) == SMALL
    assert ("may lock only 65.5 kB of memory" in rank.stderr) == (devices == "/dev")


def test_an_effective_capability_needs_no_limit():
    if not network._may_lock_any_amount():
        pytest.skip("needs IPC_LOCK")
    assert start_rank("/dev").stderr == ""


@pytest.mark.parametrize(
    ("given", "gloo", "nccl"),
    [
        ({}, "lo", "=lo"),
        ({"GLOO_SOCKET_IFNAME": "net1,net2"}, "net1,net2", "=net1,net2"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "lo", "ib"),
    ],
)
def test_nccl_takes_gloos_interface_unless_it_is_told_otherwise(given, gloo, nccl):
    os.environ.update(given)
    RankNetwork("127.0.0.1", uses_nccl_between_pods=False)
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == (gloo, nccl)
    assert "NCCL_DEBUG" not in os.environ


def test_a_rank_that_is_killed_would_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rank = RankNetwork("127.0.0.1", uses_nccl_between_pods=True)
    assert rank.transport().name == "" and not list(tmp_path.iterdir())


def test_nccl_itself_takes_the_interface_and_writes_to_the_file():
    package = find_spec("nvidia") and find_spec("nvidia.nccl")
    if not package:
        pytest.skip("needs torch's build for CUDA")
    library = Path(package.submodule_search_locations[0], "lib/libnccl.so.2")
    assert "NCCL INFO Bootstrap: Using lo:127.0.0.1" in start_rank("/nowhere", library=str(library)).stdout
    assert b"\0Using network %s\0" in library.read_bytes()


@pytest.mark.parametrize("name", ["IB", "Socket", "AWS Libfabric"])
def test_the_choice_is_read_from_nccls_log(name):
    rank = RankNetwork("127.0.0.1", uses_nccl_between_pods=True)
    assert rank.transport().name == ""
    lines = ["NET/IB : No device found.", f"Using network {name}", "DMA-BUF is available on GPU device 0"]
    Path(os.environ["NCCL_DEBUG_FILE"]).write_text("".join(f"pod:7:9 [0] NCCL INFO {line}\n" for line in lines))
    assert (rank.transport().name, rank.transport().interface) == (name, "lo")


def test_a_user_who_asked_for_nccls_log_keeps_it():
    os.environ["NCCL_DEBUG"] = "INFO"
    RankNetwork("127.0.0.1", uses_nccl_between_pods=True)
    assert "NCCL_DEBUG_FILE" not in os.environ


@pytest.mark.parametrize(
    ("name", "node", "pod", "warning"),
    [
        ("IB", True, True, None),
        ("Socket", False, False, None),
        ("Socket", True, False, "Add the RDMA device plugin's resource"),
        ("Socket", True, True, "NCCL found none that it can use"),
    ],
)
def test_the_log_names_the_transport_and_warns_of_sockets_beside_rdma(caplog, name, node, pod, warning):
    caplog.set_level(logging.INFO)
    log_transports("consumer", [Transport(name, "eth0", node, pod)] * 16)
    said, *warnings = caplog.messages
    assert said == f"NCCL's network between the consumer pods is {name} on 16 of 16 ranks. Its sockets are on eth0."
    assert [warning in each for each in warnings] == [True] * bool(warning)
