import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from rljob.cluster.placement import DeviceInfo, in_device_order, pack_pods
from support.ray_nodes import ray_nodes
from support.tiny import make_spec


@pytest.mark.parametrize(
    ("nodes", "missing"),
    [
        ([8], None),
        ([4, 2, 2, 0], None),
        ([2, 2, 2, 2], "1 consumers need 4 accelerators each, on one node, and only 0 fit"),
        ([4, 3, 1], "2 producers' engines need 2 accelerators each, on one node, and only 1 fit"),
        ([0], "nodes have none"),
    ],
)
def test_roles_that_cannot_fit_say_what_is_missing(nodes, missing):
    spec = make_spec(consumers={"gpus": 4}, producers={"gpus": 4, "parallelism": {"tensor": 2}})
    found = pack_pods(spec, nodes)
    assert missing in found if missing else found.keys() == {"producer", "consumer"}


def test_other_roles_count_and_colocated_producers_do_not():
    spec = make_spec(consumers={"gpus": 4}, producers={"colocate": True}, critic={"role": {"gpus": 2}})
    assert pack_pods(spec, [2, 6, 4]) == {"consumer": [2], "critic": [0]}
    assert "1 critic.role need 2 accelerators each" in pack_pods(spec, [5])


@pytest.mark.parametrize("seed", range(3))
def test_a_nodes_ranks_go_in_the_order_of_its_gpus(seed):
    nodes = ["b"] * 8 + ["a"] * 8 + ["b"] * 8  # two of the pods share a node
    gpus = {node: random.Random(seed).sample(range(nodes.count(node)), nodes.count(node)) for node in "ab"}
    actors = [DeviceInfo(node, {"CUDA_VISIBLE_DEVICES": str(gpus[node].pop())}) for node in nodes]
    ranks = [actors[index] for index in in_device_order(actors)]
    assert [rank.node for rank in ranks] == nodes
    assert [int(rank.devices["CUDA_VISIBLE_DEVICES"]) for rank in ranks] == [*range(8), *range(8), *range(8, 16)]
    assert in_device_order([DeviceInfo("a", {"CUDA_VISIBLE_DEVICES": f"GPU-{each}"}) for each in "ca"]) == [0, 1]


def test_pods_are_packed_on_real_nodes_with_made_up_npus():
    with ray_nodes() as nodes:
        nodes.start({"NPU": 4}, head=True)
        nodes.start({"NPU": 3})
        script = Path(__file__).with_name("place_ranks.py")
        path = os.pathsep.join(filter(None, [str(script.parents[1]), os.environ.get("PYTHONPATH")]))
        env = os.environ | nodes.env | {"PYTHONPATH": path}
        done = subprocess.run([sys.executable, script, nodes.address], env=env, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    seen = json.loads(done.stdout.splitlines()[-1])

    nodes, devices = zip(*seen["ranks"], strict=True)
    assert nodes[0::2] == nodes[1::2], "a pod's ranks share a node"
    assert sorted(map(nodes.count, set(nodes))) == [2, 4], "the last node is partly filled"
    assert len({(node, own["ASCEND_RT_VISIBLE_DEVICES"]) for node, own in seen["ranks"]}) == 6, devices
    for node in set(nodes):
        own = [int(each["ASCEND_RT_VISIBLE_DEVICES"]) for place, each in seen["ranks"] if place == node]
        assert own == sorted(own)
    assert nodes[0::2] == tuple(seen["chosen"])
    assert seen["rendezvous"] == "127.0.0.2"
    assert seen["refusal"].startswith("2 consumers need 4 accelerators each, on one node, and only 1 fit")
