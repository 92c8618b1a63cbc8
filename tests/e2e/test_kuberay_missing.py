"""On an API server of its own, since the cluster has KubeRay."""

import pytest

from rljob_operator.kube.kinds import POD, RLJOB
from support.kube import CONTROL_PLANE, control_plane, install_crds, operator, rljob, until

pytestmark = pytest.mark.e2e


def test_a_job_waits_for_kuberays_kinds_and_then_for_its_operator(program, private, tmp_path):
    if not private:
        pytest.skip("needs the programs of the private cluster")
    for name in CONTROL_PLANE:
        program(name)
    with control_plane(tmp_path) as kube:
        assert "KubeRay is not installed" in kube.helm("install", "rljob")
        kube.claim()
        with operator(kube, tmp_path):
            kube.create(rljob("early"))
            kube.told("early", "KubeRayMissing")
            install_crds(kube, "ray-operator")
            (driver,) = until(lambda: kube.pods("early"), 60)
            ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}  # there is no kubelet to say so
            kube.request("PATCH", POD.path(kube.namespace, driver["metadata"]["name"], "status"), ready)
            # The pod has no address, so this stands in for the preflight's answer.
            kube.request("PATCH", RLJOB.path(kube.namespace, "early", "status"), {"status": {"attempt": {"needs": {}}}})
            assert "KubeRay operator is running" in kube.told("early", "KubeRayNotResponding")
