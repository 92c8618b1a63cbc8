"""Uploads and fetches, between the plugin's end and a real process of the pod's end."""

import io
import json
import os
import random
from pathlib import Path

import pytest

from rljob.data.images import as_image
from rljob.data.sources import read_rows
from rljob.errors import Interrupted, UserError
from rljob.plugin import remote
from rljob.plugin.fetch import STATE, Fetcher
from rljob.plugin.submit import send
from rljob.plugin.transfer import Connection
from rljob.plugin.uploads import _described, upload_of
from rljob.storage import Folder
from rljob_api.data import Source
from rljob_api.manifest import LocalPath, texts_in
from support.kube import ROOT

ODD_NAMES = ["-rf", "a b;$(c)'\".txt", "naïve [1]*.bin", "deep/er/empty"]
LARGE = random.Random(0).randbytes(3 * remote.CHUNK_BYTES + 1)
RUN = {
    "run.json": b'{"started": "Monday", "finished": {"step": 1}}',
    "model/a.safetensors": b"a" * 10,
    "model/b.safetensors": LARGE,
    "model/config.json": b"{}",
    "episodes/step-1.jsonl": b"1\n",
    "checkpoints/step-1/manifest.json": b"{}",
    "checkpoints/step-2/attempt-1/rank-0.bin": b"not committed",
    ".run.json.draft": b"",
}


def write(folder, files):
    for name, content in files.items():
        Folder(str(folder)).write(name, content)


def read(folder):
    folder = Folder(str(folder))
    return {name: folder.read(name) for name in folder.sizes() if not name.startswith(STATE)}


def upload(path, holds="data", source=(), **spec):
    _described.cache_clear()
    spec = {"storage": {"persistentVolumeClaim": "runs"}} | spec
    return upload_of(LocalPath(dict(source, path=os.path.relpath(path)), "path", holds, str(path)), spec)


def test_odd_names_and_large_files_go_there_and_back(session, store, tmp_path):
    files = {name: name.encode() for name in ODD_NAMES} | {"deep/er/empty": b"", "large": LARGE}
    write(tmp_path / "rows", files | {".env": b"KEY=1", ".git/config": b""})
    with session(f"{store}/up") as connection:
        send(connection, f"{store}/up", upload(tmp_path / "rows"))
        Fetcher(connection, tmp_path / "back").fetch(["rows"])
    assert read(tmp_path / "back/rows") == files


def test_an_upload_that_fails_leaves_no_file_under_its_name(session, store, tmp_path):
    write(tmp_path / "model", {"a": b"first", "b": LARGE})
    planned = upload(tmp_path / "model")
    write(tmp_path / "model", {"b": LARGE[::-1]})
    with pytest.raises(ConnectionError, match="model/b changed while it was sent"), session("") as connection:
        send(connection, f"{store}/up", planned)
    assert read(store) == {"up/model/a": b"first"}


def test_an_interrupted_upload_is_cleaned_up_and_goes_on(session, tmp_path, monkeypatch):
    write(tmp_path / "model", {"a": b"first", "b": LARGE})
    chunks_of = remote.chunks_of

    def interrupted(file):
        for count, chunk in enumerate(chunks_of(file)):
            if count == 2:
                raise Interrupted
            yield chunk

    with monkeypatch.context() as patch, pytest.raises(Interrupted), session("") as connection:
        patch.setattr(remote, "chunks_of", interrupted)
        send(connection, f"{tmp_path}/claim/up", upload(tmp_path / "model"))
    assert read(tmp_path / "claim") == {"up/model/a": b"first"}
    first = (tmp_path / "claim/up/model/a").stat()
    with session("") as connection:
        send(connection, f"{tmp_path}/claim/up", upload(tmp_path / "model"))
    assert read(tmp_path / "claim/up/model") == {"a": b"first", "b": LARGE}
    assert (tmp_path / "claim/up/model/a").stat().st_ino == first.st_ino


def test_an_uploads_folder_follows_its_content_alone(tmp_path):
    for place, content in {"here": b"1", "there": b"1", "changed": b"2"}.items():
        write(tmp_path / place, {"rows/train.csv": content})
    here, there, changed = (upload(tmp_path / place / "rows").folder_name for place in ("here", "there", "changed"))
    assert here == there != changed


def test_what_an_input_takes_along(tmp_path):
    rows = json.dumps({"prompt": "?", "image": ["../pictures/a b.png", "https://example.com/c.png"]}).encode()
    write(
        tmp_path, {"rows/train-1.jsonl": rows, "rows/test.jsonl": rows, "pictures/a b.png": b"", "pictures/z.png": b""}
    )
    write(tmp_path, {"tasks/t/task.toml": b"", "tasks/t/environment/.bashrc": b"", "tasks/.env": b"", "blob": b"1"})
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/weights").symlink_to(tmp_path / "blob")
    (tmp_path / "snapshot/loop").symlink_to(tmp_path / "snapshot")
    for path, holds, files in (
        ("rows/test.jsonl", "data", {"rows/test.jsonl", "pictures/a b.png"}),
        ("rows/train-*.jsonl", "data", {"rows/train-1.jsonl", "pictures/a b.png"}),
        ("tasks", "data", {"tasks/t/task.toml", "tasks/t/environment/.bashrc"}),
        ("snapshot", "model", {"snapshot/weights"}),
    ):
        found = upload(tmp_path / path, holds)
        assert (set(found.files), found.inner_path) == (files, path)


def row(**columns):
    return json.dumps({"prompt": "?"} | columns).encode()


@pytest.mark.parametrize(
    ("files", "links", "source"),
    [
        ({"rows/a.jsonl": row(), "old/b.jsonl": row(old=1)}, {"rows/old": "old"}, {"path": "rows"}),
        ({"hard/a.jsonl": row()}, {}, {"path": "hard/a.jsonl", "split": "hard[:1]"}),
        ({"main/data/a.jsonl": row()}, {}, {"path": "main/data", "subset": "main"}),
        ({"rows/a.jsonl": row(image="../p/a.png"), "p/a.png": b"1"}, {}, {"path": "rows"}),
        ({"rows/a.jsonl": row(image="p/a.png"), "p/a.png": b"1"}, {"rows/p": "p"}, {"path": "rows"}),
        ({"far/r/a.jsonl": row(image="../a.png"), "far/a.png": b"1"}, {"r": "far/r"}, {"path": "r/*.jsonl"}),
        ({"a.jsonl": row(prompt=[{"content": [{"image": "a.png"}]}]), "a.png": b"1"}, {}, {"path": "a.jsonl"}),
        ({"a.jsonl": row() + row(Image="a"), "a": b"1"}, {}, {"path": "a.jsonl", "imagesField": "image"}),
        (
            {"a.csv": "prompt,image\n?,я.png".encode("koi8-r"), "я.png": b"1"},
            {},
            {"path": "a.csv", "encoding": "koi8-r"},
        ),
    ],
)
def test_the_job_reads_from_an_upload_what_it_reads_here(tmp_path, files, links, source):
    def rows_and_images(path):
        found = [*read_rows(Source.model_validate(source | {"path": str(path)}), "data.train[0]", ["prompt"], [])]
        paths = [Path(as_image(text, origin.folder)) for origin, _, each in found for text in texts_in(each)]
        return [each for _, _, each in found], [path.read_bytes() for path in paths if path.is_file()]

    write(tmp_path / "here", files)
    for name, target in links.items():
        (tmp_path / "here" / name).symlink_to(tmp_path / "here" / target)
    sent = upload(tmp_path / "here" / source["path"], source=source)
    write(tmp_path / "there", {name: file.path.read_bytes() for name, file in sent.files.items()})
    assert rows_and_images(tmp_path / "there" / sent.inner_path) == rows_and_images(tmp_path / "here" / source["path"])


def test_a_broken_link_among_the_rows_is_refused_and_a_damaged_file_is_left_to_the_preflight(tmp_path):
    write(tmp_path, {"rows/a.parquet": b"PAR1 and no more"})
    assert list(upload(tmp_path / "rows/a.parquet").files) == ["a.parquet"]
    (tmp_path / "rows/b.parquet").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"b\.parquet: it is a link to nothing"):
        upload(tmp_path / "rows")


def test_which_paths_stay_and_which_are_refused(tmp_path):
    write(tmp_path, {"model/config.json": b"{}"})
    mounted = {
        "storage": {},
        "podTemplate": {"spec": {"containers": [{"volumeMounts": [{"mountPath": str(tmp_path)}]}]}},
    }
    for path in ("/storage/rows.csv", "/in/the/image", str(tmp_path / "model")):
        assert upload_of(LocalPath({"name": path}, "name", "model", path), mounted) is None
    with pytest.raises(UserError, match="there is no file at"):
        upload(tmp_path / "typo.csv")
    with pytest.raises(UserError, match=r"pods cannot load one from storage\.uri"):
        upload(tmp_path / "model", "model", storage={"uri": "s3://runs"})


def test_a_fetch_takes_a_released_run_folder_but_for_its_checkpoints_and_makes_the_report(session, tmp_path):
    stored = ROOT / "tests/releases/0.1.0/stored/run"
    with session(stored) as connection:
        Fetcher(connection, tmp_path / "out").fetch([])
    fetched = read(tmp_path / "out")
    assert b"Does it learn?" in fetched.pop("report.html")
    assert fetched == {name: data for name, data in read(stored).items() if not name.startswith(("check", "attempts"))}


def test_only_whole_models_and_checkpoints_are_fetched(session, store, tmp_path):
    write(store, {name: data for name, data in RUN.items() if name != "model/config.json"})
    write(store, {"adapter/adapter_config.json": b"{}"})
    with session(store) as connection:
        fetcher = Fetcher(connection, tmp_path / "out")
        with pytest.raises(UserError, match="It is written when the job finishes"):
            fetcher.fetch(["model"])
        with pytest.raises(UserError, match="has no adapter"):
            fetcher.fetch(["adapter"])
        fetcher.fetch(["checkpoints"])
    assert list(read(tmp_path / "out")) == ["checkpoints/step-1/manifest.json"]


def test_an_interrupted_fetch_leaves_the_old_model_and_goes_on(session, tmp_path, monkeypatch):
    write(tmp_path / "run", {"run.json": RUN["run.json"], "model/config.json": b"old", "model/stale": b""})
    with session(tmp_path / "run") as connection:
        Fetcher(connection, tmp_path / "out").fetch(["model"])
    (tmp_path / "run/model/stale").unlink()
    write(tmp_path / "run", RUN)
    received = remote.received_chunks
    sizes = []

    def cut_once(stream):
        for chunk in received(stream):
            sizes.append(len(chunk))
            if sizes.count(remote.CHUNK_BYTES) == 1:
                raise Interrupted
            yield chunk

    monkeypatch.setattr(remote, "received_chunks", cut_once)
    with pytest.raises(Interrupted), session(tmp_path / "run") as connection:
        Fetcher(connection, tmp_path / "out").fetch(["model"])
    assert read(tmp_path / "out") == {"model/config.json": b"old", "model/stale": b""}
    sizes.append(remote.CHUNK_BYTES)
    with session(tmp_path / "run") as connection:
        for _ in range(2):
            Fetcher(connection, tmp_path / "out").fetch(["model"])
    assert read(tmp_path / "out") == {name: data for name, data in RUN.items() if name.startswith("model/")}
    assert sizes.count(10) == 1  # the file that had come whole came once


def test_a_fetch_replaces_only_what_it_brought_from_the_same_run(session, tmp_path):
    write(tmp_path / "run", RUN)
    write(tmp_path / "other", RUN)
    write(tmp_path / "out", {"model/mine": b"precious"})
    with session(tmp_path / "run") as connection:
        with pytest.raises(UserError, match=r"would remove .*model/mine, which has changed or did not come from"):
            Fetcher(connection, tmp_path / "out").fetch(["episodes", "model"])
        assert read(tmp_path / "out") == {"model/mine": b"precious"}
        for item in ("episodes/step-1.jsonl", "episodes"):
            Fetcher(connection, tmp_path / "out").fetch([item])
    with pytest.raises(UserError, match="Fetching episodes"), session(tmp_path / "other") as connection:
        Fetcher(connection, tmp_path / "out").fetch(["episodes"])


@pytest.mark.parametrize(
    "change",
    [
        {"out/model/README.md": b"mine"},
        {"out/model/config.json": b"edited"},
        {"run/run.json": b'{"started": "Friday"}'},
    ],
    ids=["a file was added", "a file was edited", "another run has the same path"],
)
def test_a_later_fetch_loses_nothing_that_cannot_be_fetched_again(session, tmp_path, change):
    write(tmp_path / "run", RUN)
    with session(tmp_path / "run") as connection:
        Fetcher(connection, tmp_path / "out").fetch(["model"])
        write(tmp_path, change | {"run/model/a.safetensors": b"newer"})
        before = read(tmp_path / "out")
        with pytest.raises(UserError, match="Fetching model would remove"):
            Fetcher(connection, tmp_path / "out").fetch(["model"])
    assert read(tmp_path / "out") == before


def test_the_model_of_a_job_that_trains_on_is_said_to_be_old(session, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("rljob.plugin.fetch.log.warning", lambda *message: warnings.append(message))
    write(tmp_path / "run", RUN)
    with session(tmp_path / "run") as connection:
        Fetcher(connection, tmp_path / "out").fetch(["model"])
        write(tmp_path, {"run/run.json": b'{"started": "Monday", "finished": null}', "out/model/README.md": b""})
        Fetcher(connection, tmp_path / "out").fetch(["model"])  # which has nothing to replace
    assert len(warnings) == 1


def test_names_that_would_leave_the_folder_are_left_out():
    listing = dict.fromkeys(["../up", "/root", "a/../../b", "a//b", "nul\0", "fine"], (1, ""))
    connection = Connection(io.BytesIO(), io.BytesIO(json.dumps(listing).encode() + b"\n"), "")
    assert list(connection.list("folder")) == ["fine"]
