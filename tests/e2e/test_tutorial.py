"""The tutorial's second half, as a user with only the chart's role. The fixture `release` has installed the chart."""

import json
import os

import pytest
import yaml

from rljob_operator.kube.kinds import POD
from support.kube import until
from support.tutorial import Reader

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]


def test_the_tutorial_trains_on_a_cluster(kube, tiny_model, tmp_path):
    smaller = f"--set model.name={tiny_model} --set training.steps=3"
    for role in ("producers", "consumers"):
        smaller += f" --set {role}.resources.requests.cpu=50m --set {role}.resources.requests.memory=512Mi"
    # The tests' release may have no cluster-wide objects, so the role is made here.
    roles = yaml.safe_load_all(kube.helm("template", "rljob", "--show-only=templates/user-roles.yaml"))
    role = next(role for role in roles if role["metadata"]["name"] == "rljob-edit")
    kube.apply(role | {"kind": "Role"})
    kube.kubectl("create", "rolebinding", "reader", "--role=rljob-edit", "--user=reader")
    # The fixture has made the claim.
    prelude = f"""
        kubectl() {{
            case "$1 $2" in
                "apply -f") command kubectl "$@" --namespace={kube.namespace} --dry-run=client ;;
                "rljob submit") command kubectl "$@" --namespace={kube.namespace} --as=reader {smaller} ;;
                *) command kubectl "$@" --namespace={kube.namespace} --as=reader ;;
            esac
        }}
    """
    reader = Reader(tmp_path, prelude)
    reader.follow("Write the data", "Write the reward", "Write the job", "Make a place for files")
    reader.save_files("Use the model")

    sent = reader.follow("Send the job")
    assert "Inlined scoring.py" in sent
    assert sent.count("Uploading") == 2  # the model, and the one file of both sources
    watched = reader.follow("Watch it")
    assert watched.count("Step 3/3") == 1
    assert "cities is Complete" in watched
    reader.follow("Fetch the model")

    fetched = reader.folder / "cities"
    assert {"model", "report.html", "episodes", "logs"} <= set(os.listdir(fetched))
    assert not (fetched / "checkpoints").exists()
    last = json.loads((fetched / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"reward/city/avg", "eval/heldout/accuracy"} <= last.keys()

    # The job and its pods are gone.
    stored = reader.run("kubectl rljob logs cities --storage runs")
    assert "from the run folder" in stored
    assert all(line in stored for line in ("Checking cities", "Step 3/3", "cities: 3 steps in"))
    until(lambda: not kube.list(POD, labelSelector="rljob.dev/role=transfer"))
