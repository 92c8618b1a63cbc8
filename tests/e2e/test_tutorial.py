"""The tutorial's second half. The fixtures `release` and `jobs` have followed it up to "Send the job"."""

import json

import pytest

from support.tutorial import Reader

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]


def test_the_tutorial_trains_on_a_cluster(kube, model, tmp_path):
    smaller = f"--set model.name={model} --set training.steps=3"
    for role in ("producers", "consumers"):
        smaller += f" --set {role}.resources.requests.cpu=50m --set {role}.resources.requests.memory=512Mi"
    prelude = f"""
        kubectl() {{ command kubectl --namespace={kube.namespace} "$@"; }}
        rljob() {{ command rljob "$@" {smaller}; }}
    """
    reader = Reader(tmp_path, prelude)
    reader.follow("Write the data", "Write the reward", "Write the job")
    reader.save_files("Use the model")

    assert "Inlined scoring.py" in reader.follow("Send the job")
    assert "Step 3/3" in reader.follow("Watch it")
    reader.follow("Fetch the model")

    assert (reader.folder / "cluster-model/model.safetensors").exists()
    log = kube.kubectl("exec", "shell", "--", "cat", f"/storage/{kube.namespace}/cities/metrics.jsonl")
    assert {"reward/city/avg", "eval/heldout/accuracy"} <= json.loads(log.splitlines()[-1]).keys()
