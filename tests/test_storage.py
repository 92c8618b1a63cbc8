import pytest

from rljob.storage import Folder


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    root = request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path)
    return Folder(f"{root}/run [1]*")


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


def test_a_folder_is_moved_with_all_below_it(folder):
    folder.write("a/one", b"1")
    folder.write("a/b/two", b"22")
    folder.move("a", "c/d", last="one")
    folder.move("a", "c/d")
    assert folder.sizes() == {"c/d/one": 1, "c/d/b/two": 2}


def test_a_folder_is_shown_without_its_password():
    folder = Folder("memory://user:SECRET_PW@host/run") / "model"
    assert str(folder) == "memory://***@host/run/model" and "SECRET_PW" in folder.url
