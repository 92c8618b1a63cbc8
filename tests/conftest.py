import gc
import os
import shutil
import socket
import subprocess
import time
import uuid

import hypothesis
import pytest

from rljob.processes import GC_THRESHOLD
from rljob.stats import tracker
from rljob_api.driver import QUIET_ENV

os.environ.update(QUIET_ENV)
gc.set_threshold(GC_THRESHOLD)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name not in ("test_embedded.py", "test_joined.py", "test_engines.py"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def no_stats_left_over():
    """What users' code records outside a call, as on import, would come with the next test's first step."""
    yield
    tracker.export(reset=True)


@pytest.fixture(autouse=True)
def no_secrets_left_over(monkeypatch):
    monkeypatch.setattr("rljob.redaction._known", {})


@pytest.fixture(scope="session")
def missing():
    """`missing(what, remedy)` skips the test, except in CI, where it fails."""

    def report(what, remedy):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing: {remedy}")

    return report


@pytest.fixture(scope="session")
def program(missing):
    """`program(name)` is its path."""
    return lambda name: shutil.which(name) or missing(name, "install micromamba and Go, then run `make tools`")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama."""
    from support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def s3_server(program, tmp_path_factory):
    """SeaweedFS on loopback, with the environment pointing at it."""
    import s3fs

    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    names = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    folder = tmp_path_factory.mktemp("seaweedfs")
    command = [program("weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.raftHashicorp", "-master.volumeSizeLimitMB=256", "-volume.max=200"]
    command += ["-master.telemetry=false", "-master.electionTimeout=1s", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports[0]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            deadline = time.monotonic() + 90
            while socket.socket().connect_ex(("127.0.0.1", ports[0])):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.2)
            s3fs.S3FileSystem(skip_instance_cache=True).mkdir("runs")
            yield
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def s3(s3_server):
    """The URL of an empty place on a real S3 server."""
    return f"s3://runs/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def gcs_bucket(program, tmp_path_factory):
    from support.object_stores import gcs_server

    with gcs_server(program("fake-gcs-server"), tmp_path_factory.mktemp("gcs")) as url:
        yield url


@pytest.fixture(scope="session")
def azure_bucket(program, tmp_path_factory):
    from support.object_stores import azure_server

    with azure_server(program("azurite-blob"), tmp_path_factory.mktemp("azure")) as url:
        yield url


@pytest.fixture
def gcs(gcs_bucket):
    """The URL of an empty place on an emulator of Google Cloud Storage. For nightly tests, as is `azure`."""
    return f"{gcs_bucket}/{uuid.uuid4().hex}"


@pytest.fixture
def azure(azure_bucket):
    return f"{azure_bucket}/{uuid.uuid4().hex}"
