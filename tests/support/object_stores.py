"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback. Each yields the URL of an empty bucket."""

import base64
import os
import socket
import subprocess
import time
from contextlib import contextmanager

import fsspec
import pytest


@contextmanager
def gcs_server(program, folder):
    port = _free_port()
    address = f"127.0.0.1:{port}"
    command = [program, "-scheme=http", "-host=127.0.0.1", f"-port={port}", "-backend=memory"]
    command += [f"-external-url=http://{address}", f"-public-host={address}"]
    with pytest.MonkeyPatch.context() as patch, _serving(command, port, folder):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
        # Without these, gcsfs looks for credentials, in the end at the cloud's metadata service.
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setenv("FSSPEC_GS_TOKEN", "anon")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        fsspec.filesystem("gs").mkdir("runs")
        yield "gs://runs"


@contextmanager
def azure_server(program, folder):
    port = _free_port()
    key = base64.b64encode(os.urandom(32)).decode()
    command = [program, "--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AZURITE_ACCOUNTS", f"team:{key}")
        # With a key, adlfs looks for no other credentials.
        connection = f"AccountName=team;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/team"
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        with _serving(command, port, folder):
            fsspec.filesystem("az").mkdir("runs")
            yield "az://runs"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _serving(command, port, folder):
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            deadline = time.monotonic() + 90
            while not _answers(port):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.2)
            yield
        finally:
            server.kill()


def _answers(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
