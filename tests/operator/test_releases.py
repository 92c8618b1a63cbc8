"""What each release left in users' clusters. Never edit these files: a later version must take them as they are."""

import json
from datetime import UTC, datetime

import pytest
import yaml

from rljob_api.manifest import validate
from rljob_operator.children import all_children
from rljob_operator.kube.kinds import OWNERS
from rljob_operator.kube.objects import Observed
from rljob_operator.policy.decide import decide
from rljob_operator.policy.job import read_job
from rljob_operator.settings import Settings, load_settings
from support.kube import ROOT

RELEASES = ROOT / "tests/releases"


def each(pattern):
    paths = sorted(RELEASES.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASES)))


def within(old, new):
    """`new` less what a later version has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(value, new.get(key)) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


@each("*/objects/*.json")
def test_the_crd_keeps_all_of_a_stored_object(kube, path):
    old = json.loads(path.read_text())
    name = old["metadata"]["name"]
    if "path" in old["spec"]["storage"]:  # the guard rails tie it to the namespace
        old["spec"]["storage"]["path"] = f"{kube.namespace}/{name}"
    kube.create(old | {"metadata": {"name": name}})
    status = OWNERS[old["kind"]].path(kube.namespace, name, "status")
    new = kube.request("PATCH", status, {"status": old["status"]}, fieldValidation="Strict")
    del old["metadata"]
    assert within(old, new) == old


@each("*/objects/*.json")
def test_the_operator_carries_on_with_a_stored_object(path):
    old = json.loads(path.read_text())
    job, blueprint = read_job(old, Settings(guardRails={"exemptNamespaces": ["*"]}))
    assert job.fault is None
    assert job.spec_digest == old["status"]["attempt"]["specDigest"], "an upgrade would restart running jobs"
    assert within(old["status"], job.status.model_dump(mode="json")) == old["status"]
    assert validate(json.loads(blueprint.manifest), path.name).spec.model == blueprint.spec.model
    labels = dict(pair.split("=") for pair in old["status"]["selector"].split(","))
    cluster = all_children(blueprint)[-1]["spec"]
    selected = [group for group in cluster["workerGroupSpecs"] if labels == within(labels, labels_of(group))]
    assert len(selected) == (not blueprint.spec.producers.colocate)
    if job.status.finished:
        assert decide(job, Observed(), datetime.now(UTC)).status == job.status


def test_a_sweep_of_length_penalties_keeps_the_digest_that_its_release_gave_it():
    old = json.loads((RELEASES / "0.1.0/objects/rlprofile-sweep.json").read_text())
    old["spec"]["sweep"]["algorithms"] = [{"name": "grpo", "lengthPenalty": {"bufferTokens": 2, "factor": 1}}]
    job, _ = read_job(old, Settings())
    assert job.spec_digest == "d2064a5a"


def labels_of(group):
    return group["template"]["metadata"]["labels"]


@each("*/chart/values.yaml")
def test_the_chart_and_the_operator_take_old_values(admin, path):
    values = yaml.safe_load(path.read_text())
    assert "kind: Deployment" in admin.helm("template", "rljob", values=values)
    assert [pool.name for pool in load_settings(path).node_pools] == [pool["name"] for pool in values["nodePools"]]
