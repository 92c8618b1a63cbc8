import itertools

import pytest

from support.kube import CONTROL_PLANE, control_plane, wait_for_crds

POOLS = [{"name": "h100", "nodeSelector": {"gpu": "h100"}}, {"name": "spot", "spot": True}]
numbers = itertools.count()


@pytest.fixture(scope="session")
def admin(program, tmp_path_factory):
    """A real API server with the chart installed, and no node. Namespaces named rails-* bring their own guard rails."""
    for name in CONTROL_PLANE:
        program(name)
    with control_plane(tmp_path_factory.mktemp("control-plane")) as kube:
        kube = kube.new_namespace("rljob")
        kube.helm("install", "rljob", values={"nodePools": POOLS, "guardRails": {"exemptNamespaces": ["rails-*"]}})
        wait_for_crds(kube)
        yield kube


@pytest.fixture
def kube(admin):
    """A namespace of the test's own."""
    return admin.new_namespace(f"test-{next(numbers)}")
