"""What `kubectl apply` refuses, on a real API server, and that `rljob run` agrees."""

import copy
import itertools
import json
import shutil
import subprocess
import sys
import typing

import pytest
from pydantic import ValidationError

from rljob_api import manifest_yaml
from rljob_api.job import Spec
from rljob_api.profile import ProfileSpec
from rljob_api.schema import DEFINITIONS, crd
from rljob_api.section import Section, rules_of
from rljob_operator.kube.client import ApiError
from rljob_operator.kube.kinds import RLJOB, RLPROFILE
from support.kube import ROOT, rljob, rlprofile, until


def verdict(kube, job):
    """The API server's objection, if it has one."""
    try:
        kube.create(job, dryRun="All")
    except ApiError as error:
        return str(error)


def placed(section, path=()):
    """Each section of the spec, with the way to it. 0 stands for a list's first item."""
    yield section, path
    for field in section.model_fields.values():
        stack = [(field.annotation, (*path, field.alias))]
        while stack:
            kind, where = stack.pop()
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from placed(kind, where)
            step = {list: (0,), dict: ("key",)}.get(typing.get_origin(kind), ())
            stack += [(argument, where + step) for argument in typing.get_args(kind)]


def with_section(parent, path, section):
    if not path:
        return section
    if path[0] == 0:
        return [with_section(parent[0] if parent else {}, path[1:], section)]
    return (parent or {}) | {path[0]: with_section((parent or {}).get(path[0]), path[1:], section)}


RULES = {
    (rule.holds.__qualname__): (path, rule)
    for section, path in reversed([*placed(Spec), *placed(ProfileSpec)])
    for rule in rules_of(section)
}


@pytest.mark.parametrize(("path", "rule"), RULES.values(), ids=RULES)
def test_cel_and_python_agree(kube, path, rule):
    fields = list(rule.broken_by.items())
    for size in range(len(fields), -1, -1):
        for part in itertools.combinations(fields, size):
            is_profiles = path[:1] == ("sweep",) or rule.holds.__qualname__.startswith("Profile")
            job = rlprofile() if is_profiles else rljob()
            if path[-1:] == ("topology",):
                job["spec"]["nodePools"] = [{"name": "own"}]
            job["spec"] = with_section(job["spec"], path, dict(part))
            try:
                python = DEFINITIONS[job["kind"]].manifest.model_validate(job) and ""
            except ValidationError as error:
                python = str(error)
            server = verdict(kube, job) or ""
            if "a job on a cluster needs a run folder" in server:
                server = ""
            assert bool(server) == bool(python), (part, server, python)
            assert size < len(fields) or (rule.message in server and rule.message in python), (server, python)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (rljob(training={"stepz": 3}), 'unknown field "spec.training.stepz"'),
        (rljob(training={"steps": 0}), "spec.training.steps"),
        (rljob(rollout={"temperature": 0}), "spec.rollout.temperature"),
        (rljob(consumers={"replicas": 0}), "spec.consumers.replicas"),
        (rljob(consumers={"gpus": 3, "parallelism": {"tensor": 2}}), "must divide the ranks"),
        (rljob(consumers={"resources": {"limits": {"memory": "lots"}}}), "spec.consumers.resources.limits.memory"),
        (rljob(rewards=[{"type": "vibes"}]), "Unsupported value"),
        (rljob(nodePools=[{"name": "a"}, {"name": "a"}]), "Duplicate value"),
        (rljob(nodePools=[{"name": "a", "accelerator": "gpu; reboot"}]), "accelerator"),
        (rljob("x" * 48), "at most 47"),
        (rlprofile("x" * 40), "at most 39"),
        (rlprofile(sweep={"phases": ["dream"]}), "spec.sweep.phases"),
        (rljob(sweep={}), 'unknown field "spec.sweep"'),
        (rljob("qwen2.5"), "metadata.name must be"),
        (rljob("7b"), "metadata.name must be"),
    ],
)
def test_the_crd_refuses(kube, job, words):
    assert words in verdict(kube, job)


def test_the_chart_refuses_what_only_it_can_know(kube):
    unknown = until(lambda: verdict(kube, rljob(consumers={"pool": "h200"})))  # a new policy takes a moment to apply
    assert "spec.consumers.pool: 'h200' is not a node pool. The cluster's are: h100, spot." in unknown
    assert "needs a run folder" in verdict(kube, rljob(storage={}))
    assert not verdict(kube, rljob(consumers={"pool": "h100"}, producers={"pool": "own"}, nodePools=[{"name": "own"}]))
    assert not verdict(kube, rljob("x" * 47))
    growing = rljob(producers={"autoscale": {"maxReplicas": 2}})
    assert not verdict(kube, growing)
    growing["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    assert "at one size" in verdict(kube, growing)
    elsewhere = {"role": {"pool": "h200"}}
    for field in ("reference", "critic", "visionEncoder"):
        assert f"spec.{field}.role.pool: 'h200'" in verdict(kube, rljob(**{field: elsewhere}))
    rewards = [{"type": "exact"}, {"type": "model", "model": {"name": "judge"}} | elsewhere]
    assert "spec.rewards[*].role.pool: 'h200'" in verdict(kube, rljob(rewards=rewards))
    assert "spec.producers.pool: 'h200'" in verdict(kube, rlprofile(producers={"pool": "h200"}))
    kube.create(rljob(suspend=True, critic=elsewhere, nodePools=[{"name": "h200"}]))
    kube.edit("job", critic={"role": {"pool": "h100"}})
    with pytest.raises(ApiError, match="'h300' is not a node pool"):
        kube.edit("job", critic={"role": {"pool": "h300"}})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_is_accepted(kube, path):
    kube.kubectl("label", "--local", "-f", path, "read=yes")  # its YAML parser is stricter than ours
    for job in (each for each in manifest_yaml.parse(path.read_bytes(), path.name) if each.get("kind") in DEFINITIONS):
        objection = verdict(kube, job)
        assert not objection or "ValidatingAdmissionPolicy" in objection  # pools and claims are each cluster's own


def test_stored_defaults_change_nothing(kube):
    """And free-form parts are kept whole."""
    template = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"rdma/ib": 1}}}]}}
    job = rljob(podTemplate=template, consumers={"resources": {"requests": {"cpu": 2, "memory": "1Gi"}}})
    assert Spec.model_validate(kube.create(job, dryRun="All")["spec"]) == Spec.model_validate(job["spec"])


ROWS = [{"rows": [{"prompt": "other", "answer": "1"}]}]
WHEN = "2030-01-01T00:00:00Z"
RUNNING = {"type": "Progressing", "status": "True", "reason": "Running", "message": "", "lastTransitionTime": WHEN}
STATUS = {
    "step": 1,
    "reward": 0.5,
    "conditions": [RUNNING],
    "attempt": {"number": 1, "specDigest": "", "pods": {"a": "b"}},
}
FIRST = {
    "podTemplate": {"spec": {"schedulerName": "a"}},
    "data": {"train": [{"rows": [{"prompt": "p", "answer": "1"}]}]},
}


@pytest.mark.parametrize(
    ("change", "while_running", "while_suspended"),
    [
        ({"producers": {"replicas": 5}}, True, True),
        ({"producers": {"autoscale": {"maxReplicas": 5}}}, True, True),
        ({"critic": {"role": {}}}, False, True),
        ({"ttlSecondsAfterFinished": 5}, True, True),
        ({"producers": {"gpus": 1}}, False, True),
        ({"consumers": {"replicas": 2}}, False, True),
        ({"training": {"steps": 9}}, False, True),
        ({"image": "added"}, False, True),
        ({"podTemplate": None}, False, True),
        ({"podTemplate": {"spec": {"schedulerName": "b"}}}, False, True),
        ({"data": {"eval": ROWS}}, False, True),
        ({"data": {"train": ROWS}}, False, False),
        ({"data": {"promptField": "question"}}, False, False),
        ({"model": {"name": "other"}}, False, False),
        ({"model": {"configOverrides": {"rope_theta": 1}}}, False, False),
        ({"storage": {"path": "elsewhere"}}, False, False),
    ],
    ids=str,
)
def test_what_may_change_when(kube, change, while_running, while_suspended):
    for name, suspend, allowed in (("running", False, while_running), ("suspended", True, while_suspended)):
        kube.create(rljob(name, suspend=suspend, **copy.deepcopy(FIRST)))
        kube.request("PATCH", RLJOB.path(kube.namespace, name, "status"), {"status": STATUS})
        if allowed:
            kube.edit(name, **change)
        else:
            with pytest.raises(ApiError, match=rf"can (never )?change.*: spec\.{next(iter(change))}"):
                # The rules pass over a write of the status, which this must not be taken for.
                kube.request("PATCH", RLJOB.path(kube.namespace, name), {"spec": change, "status": {"step": 9}})


def test_kubectl_scale_sets_the_producers(kube):
    kube.create(rljob())
    kube.kubectl("scale", "rljobs.rljob.dev/job", "--replicas=4")
    assert kube.list(RLJOB)[0]["spec"]["producers"]["replicas"] == 4


@pytest.mark.parametrize("change", [{"producers": {"replicas": 2}}, {"sweep": {"repeats": 9}}], ids=str)
def test_a_profiles_pods_and_sweep_change_only_while_it_is_suspended(kube, change):
    kube.create(rlprofile())
    with pytest.raises(ApiError, match="only while the job is suspended"):
        kube.edit("job", RLPROFILE, **change)
    kube.edit("job", RLPROFILE, suspend=True, **change)


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_kubectl_apply_can_hold_the_crd(kind):
    assert len(json.dumps(crd(kind), separators=",:")) < 0.8 * 2**18  # it keeps a copy in an annotation


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_every_field_has_a_description(kind):
    def undescribed(node, path):
        for name, child in node.get("items", node).get("properties", {}).items():
            if "description" not in child and name != "metadata":
                yield f"{path}.{name}"
            yield from undescribed(child, f"{path}.{name}")

    assert not list(undescribed(crd(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))


def test_a_stale_generated_file_fails_the_check(tmp_path):
    script = shutil.copytree(ROOT / "hack", tmp_path / "hack") / "generate.py"
    shutil.copytree(ROOT / "tests/support", tmp_path / "tests/support")
    subprocess.run([sys.executable, script], check=True)
    (tmp_path / "docs/fields.md").write_text("edited")
    check = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert (check.returncode, check.stderr.partition(". Run")[0]) == (1, "stale: docs/fields.md")
