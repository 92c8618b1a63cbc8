"""The head start on downloads, against a small hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from rljob.models import resolve
from rljob.models.download import downloading, missing_models
from rljob_api.model import Model
from support.tiny import make_spec

pytestmark = pytest.mark.timeout(120)

COMMIT = "a" * 40
PIECE = 11 * 2**20  # more than the client holds before it writes
FILES = {"config.json": b"{}", "model.safetensors": bytes(2 * PIECE)}
POLICY = {"name": "org/policy", "revision": COMMIT}


class Hub(BaseHTTPRequestHandler):
    """Serves `FILES` for any model. The weights' second half waits for `server.go_on`."""

    def do_HEAD(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.asked.append((self.command, name))
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": etag(name)} for name in FILES]
            body = json.dumps(tree).encode()
        else:
            body = FILES.get(name) or json.dumps({"id": "org/policy", "sha": COMMIT}).encode()
        self.send_response(200)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": etag(name)}.items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:PIECE])
        if body[PIECE:]:
            self.server.go_on.wait()
            self.wfile.write(body[PIECE:])

    def log_message(self, *arguments):
        pass


def etag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.go_on = threading.Event()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def test_a_worker_takes_over_the_head_start_and_counts_it_as_progress(hub, monkeypatch):
    monkeypatch.setattr(resolve, "WATCH_SECONDS", 0.05)
    monkeypatch.setattr(resolve, "beat", hub.go_on.set)  # the download ends only once the waiting worker has beaten
    spec = make_spec().model_copy(update={"model": Model(**POLICY)})
    with downloading(spec, in_little_memory=True):
        while ("GET", "model.safetensors") not in hub.asked:
            time.sleep(0.05)
        folder = resolve.model_folder(spec.model)
    assert Path(folder, "model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert hub.asked.count(("GET", "model.safetensors")) == 1 and missing_models(spec) == []


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (None, ["policy", "reference", "judge"]),
        ("consumer", ["policy"]),
        ("reference", ["reference"]),
        ("producer", ["policy", "judge"]),
    ],
)
def test_a_role_fetches_only_the_hub_models_that_it_loads(monkeypatch, tmp_path, role, names):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    spec = make_spec(
        algorithm={"kl": {"coefficient": 0.1}},
        reference={"model": POLICY | {"name": "org/reference"}, "role": {}},
        rewards=[{"type": "model", "model": model} for model in (POLICY | {"name": "org/judge"}, {"name": "/folder"})],
    ).model_copy(update={"model": Model(**POLICY)})
    assert [model.name for model in missing_models(spec, role)] == [f"org/{name}" for name in names]
