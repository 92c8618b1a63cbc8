"""The chart's values in docs/networking.md, as the operator renders them for the example that relies on them."""

import re
import textwrap

import pytest
import yaml

from rljob_operator.children import all_children
from rljob_operator.policy.job import read_job
from rljob_operator.settings import Settings
from support.kube import ROOT

RECIPES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/networking.md").read_text(), re.DOTALL)


def consumer_container(defaults, own=None):
    manifest = yaml.safe_load((ROOT / "examples/dapo-32b.yaml").read_text())
    manifest["metadata"] |= {"namespace": "team", "uid": "1", "generation": 1}
    manifest["spec"]["consumers"] |= own or {}
    job, blueprint = read_job(manifest, Settings.model_validate({"nodePools": [{"name": "h100"}]} | defaults))
    assert job.fault is None
    groups = {group["groupName"]: group for group in all_children(blueprint)[-1]["spec"]["workerGroupSpecs"]}
    assert "rdma/ib" not in str(groups["producer"])
    return groups["consumer"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(("recipe", "is_root"), [(0, False), (1, True)])
def test_a_recipe_reaches_the_consumers(recipe, is_root):
    container = consumer_container(yaml.safe_load(textwrap.dedent(RECIPES[recipe])))
    limits = container["resources"]["limits"]
    assert (int(limits["rdma/ib"]), int(limits["nvidia.com/gpu"])) == (1, 8)
    security = container["securityContext"]
    assert (security.get("runAsUser") == 0) == ("IPC_LOCK" in security["capabilities"].get("add", [])) == is_root


def test_a_job_may_ask_for_the_devices_itself():
    own = yaml.safe_load(textwrap.dedent(RECIPES[0]))["defaults"]["roles"]["consumers"]
    assert "rdma/ib" in consumer_container({}, own)["resources"]["limits"]
