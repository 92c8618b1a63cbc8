import sys

import pytest

from rljob.data.sources import read_rows
from rljob.errors import UserError
from rljob.storage import Folder
from rljob_api.data import Source

EMULATED = [pytest.param(name, marks=pytest.mark.nightly) for name in ("gcs", "azure")]


@pytest.fixture(params=["tmp_path", "s3", *EMULATED])
def folder(request):
    return Folder(f"{request.getfixturevalue(request.param)}/run [1]*")


def test_files_are_written_listed_and_removed(folder):
    assert folder.names() == []
    folder.write("a/b/one", b"1")
    folder.write("a/two", b"old")
    folder.write("a/two", b"22")
    folder.write("ab", b"")

    assert folder.names() == ["a", "ab"]
    assert (folder / "a").sizes() == {"b/one": 1, "two": 2}
    assert folder.read("a/two") == b"22"

    folder.remove("a")
    folder.remove("never-there")
    assert folder.sizes() == {"ab": 0}
    assert not folder.has("a/two")


def test_a_folder_is_not_confused_with_one_whose_name_is_longer(folder):
    for name in ("step-1/one", "step-10/ten", "step-1.json"):
        folder.write(name, b"1")
    assert (folder / "step-1").names() == ["one"] and (folder / "step-1").sizes() == {"one": 1}
    assert (folder / "step").names() == [] and (folder / "step").sizes() == {} and not folder.has("step")
    folder.remove("step-1")
    folder.remove("step-1.json")
    assert folder.sizes() == {"step-10/ten": 1}


def test_an_empty_file_and_a_missing_one_are_told_apart(folder):
    folder.write("empty", b"")
    assert folder.has("empty") and folder.read("empty") == b""
    with pytest.raises(FileNotFoundError):
        folder.read("missing")
    folder.remove("empty")
    assert not folder.has("empty")


def test_a_folder_is_moved_with_all_below_it(folder):
    folder.write("a/one", b"1")
    folder.write("a/b/two", b"22")
    folder.move("a", "c/d", last="one")
    folder.move("a", "c/d")
    assert folder.sizes() == {"c/d/one": 1, "c/d/b/two": 2}


def test_a_folder_is_shown_without_its_password():
    folder = Folder("memory://user:SECRET_PW@host/run") / "model"
    assert str(folder) == "memory://***@host/run/model" and "SECRET_PW" in folder.url


@pytest.mark.parametrize(
    ("scheme", "client", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_client_is_named_by_its_extra(monkeypatch, scheme, client, extra):
    monkeypatch.setitem(sys.modules, client, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    remedy = f"Cannot open {scheme}://runs/a: {scheme}:// needs rljob's {extra} extra. Install it"
    with pytest.raises(UserError, match=f"^{remedy}"):
        Folder(f"{scheme}://runs/a")
    with pytest.raises(UserError, match=f"^data.train.0..path: {remedy}"):
        next(read_rows(Source(path=f"{scheme}://runs/a"), "data.train[0]", [], []))


def test_an_unknown_scheme_is_answered_with_the_known_ones():
    with pytest.raises(
        UserError, match=r"not known: azure\. Give a folder, or a URL that begins with s3://, gs:// or az"
    ):
        Folder("azure://runs/a")
