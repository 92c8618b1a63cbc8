"""A source gives the rows of its subset, its split and its slice and no others, and says which files they are in."""

import functools
import gzip
import http.server
import json
import threading

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob.data.dataset import load_data
from rljob.errors import UserError
from rljob_api.data import Data
from rljob_api.manifest import is_hub_id
from support.tiny import make_spec

ROWS = [{"prompt": str(number), "answer": "1"} for number in range(10)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def load(path=None, **source):
    source |= {"path": str(path)} if path else {}
    return load_data(make_spec(data={"train": [source]}), lambda chats: [1] * len(chats), 10**6)


def asked(path=None, **source):
    return [prompt.messages[0]["content"] for prompt in load(path, **source).train.in_file_order()]


def folder_of(root, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"prompt": name, "answer": "1"}).encode()
        (root / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return root


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[:80%]", "01234567"),
        ("train[80%:]", "89"),
        ("train[2:4]", "23"),
        ("train[-3:]", "789"),
        ("[:2]", "01"),
        ("train[:10%] + train[80%:]", "089"),
        ("train", "0123456789"),
    ],
)
def test_slices_are_alike_for_every_kind_of_source(split, expected, tmp_path):
    (tmp_path / "all.jsonl").write_text("{}\n" + LINES)
    for name, rows in (("train-0", ROWS[:3]), ("train-1", ROWS[3:])):
        (tmp_path / "parts").mkdir(exist_ok=True)
        pd.DataFrame(rows).to_csv(tmp_path / f"parts/{name}.csv", index=False)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    for path in ("all.jsonl", "parts", "parts/*.csv", "saved"):
        assert asked(tmp_path / path, split=split) == list(expected), path
    assert asked(rows=ROWS, split=split) == list(expected)
    assert asked(rows=ROWS, split=split, limit=1) == list(expected[:1])


@given(st.integers(10, 40), st.integers(10, 90))
def test_two_slices_at_one_percentage_share_no_row_and_lose_none(count, percent):
    rows = [{"prompt": str(number), "answer": "1"} for number in range(count)]
    both = asked(rows=rows, split=f"train[:{percent}%]") + asked(rows=rows, split=f"train[{percent}%:]")
    assert both == [row["prompt"] for row in rows]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"split": "test"}, r"is one table, with no split 'test'.*--set data.train\[0\].split=null"),
        ({"split": "test[:5]"}, "with no split 'test'"),
        ({"split": "train[:80.5%]"}, "Write a name, and any slice"),
        ({"split": "train[5:80%]"}, "Write a name, and any slice"),
        ({"split": "train[::2]"}, "Write a name, and any slice"),
        ({"split": "train+"}, "Write a name, and any slice"),
        ({"split": "train[:120%]"}, r"has the slice \[:120%\]"),
        ({"split": "train[20:]"}, "takes none of 10 rows"),
    ],
)
def test_what_cannot_apply_to_a_table_is_refused(source, message, tmp_path_factory):
    (path := tmp_path_factory.mktemp("rows") / "all.jsonl").write_text(LINES)
    for origin in ({"path": path}, {"rows": ROWS}):
        with pytest.raises(UserError, match=message):
            load(**origin, **source)


def test_a_file_is_the_split_and_the_subset_that_its_path_says(tmp_path):
    assert asked(folder_of(tmp_path, "main/test.jsonl") / "main/test.jsonl", subset="main", split="test")
    assert asked(folder_of(tmp_path, "copy/heldout.jsonl") / "copy/heldout.jsonl", subset="main", split="test")


def test_a_local_copy_stands_in_for_the_split_of_an_evaluation(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("copies")  # whose name tells no split

    def evaluated(name):
        data = {"train": [{"rows": ROWS}], "eval": [{"path": str(tmp_path / name), "split": "test"}]}
        return load_data(make_spec(data=data), lambda chats: [1] * len(chats), 10**6)

    folder_of(tmp_path, "hard.jsonl", "train.jsonl")
    assert "is taken for the split 'test'" in evaluated("hard.jsonl").notices[0]
    with pytest.raises(UserError, match="with no split 'test'"):
        evaluated("train.jsonl")
    (tmp_path / "all.jsonl").write_text(json.dumps({"prompt": "?", "answer": "1", "split": "train"}))
    with pytest.raises(UserError, match="the row's `split` is 'train'"):
        evaluated("all.jsonl")


def test_a_glob_does_not_train_on_its_held_out_files(tmp_path):
    assert asked(folder_of(tmp_path, "train.jsonl", "test.jsonl") / "*.jsonl") == ["train.jsonl"]


def test_train_does_not_stand_for_rows_that_say_they_are_not():
    with pytest.raises(UserError, match="row 2: the row's `split` is 'test'"):
        load(rows=[ROWS[0] | {"split": "train"}, ROWS[1] | {"split": "test"}], split="train")


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (["train-0.jsonl", "train-1.jsonl", "test.jsonl"], {"split": "train"}, [0, 1]),
        (["train_test_split/train.jsonl", "train_test_split/test.jsonl"], {"split": "train"}, [0]),
        (["train_test_split/train.jsonl", "train_test_split/test.jsonl"], {"split": "test"}, [1]),
        (["train/0.jsonl", "test/0.jsonl"], {"split": "test+train"}, [1, 0]),
        (["train_sft.jsonl", "train_prefs.jsonl", "test_prefs.jsonl"], {"split": "train_prefs"}, [1]),
        (["train.jsonl", "held-out.jsonl"], {"split": "held-out"}, [1]),
        (["main/train.jsonl", "socratic/train.jsonl"], {"subset": "main"}, [0]),
        (["a.jsonl", "dataset_info.json", ".cache/b.jsonl"], {}, [0]),
        *((["train.jsonl", f"{word}.jsonl"], {"split": word}, [1]) for word in ("val", "valid", "dev", "eval")),
    ],
)
def test_the_files_of_a_folder(names, source, expected, tmp_path):
    assert asked(folder_of(tmp_path, *names), **source) == [names[index] for index in expected]


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["train.jsonl", "dev.jsonl"], {}, "several splits, in dev.jsonl, train.jsonl"),
        (["train.jsonl"], {"split": "tset"}, "no file with that word in its name, only train.jsonl"),
        (["test.jsonl"], {"split": "train"}, "no file with that word"),
        (["train_test.jsonl"], {"split": "train"}, "could be of 'test' too"),
        (["test/train-0.jsonl"], {"split": "train"}, "could be of 'test' too"),
        (["main/a.jsonl", "socratic/a.jsonl"], {"subset": "mian"}, "subfolders are main, socratic"),
        (["train.jsonl", "train.jsonl.gz"], {}, "both train.jsonl and train.jsonl.gz"),
        (["train.jsonl", "train.json"], {"split": "train"}, "the same rows twice"),
        (["a.txt", "b.xlsx"], {}, "no JSON, CSV, TSV, Parquet or Arrow file, only a.txt, b.xlsx"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(names, source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(folder_of(tmp_path, *names), **source)


def test_a_folder_and_a_glob_say_what_they_gave(tmp_path):
    folder = folder_of(tmp_path / "data [1]", "train-0.jsonl", "train-1.jsonl", "test.jsonl", "more.txt", "b.xlsx")
    assert load(folder, split="train").notices == [
        f"data.train[0]: the folder {folder} gave 2 files: train-0.jsonl, train-1.jsonl. "
        "Passed over: test.jsonl, b.xlsx, more.txt."
    ]
    assert (
        load(folder / "t*", split="test")
        .notices[0]
        .endswith(": test.jsonl. Passed over: train-0.jsonl, train-1.jsonl.")
    )
    assert asked(folder / "t*", limit=2) == ["train-0.jsonl"]  # without the row of test.jsonl
    with pytest.raises(UserError, match=r"data.train\[0\].path: there is no file"):
        load(folder / "*.parquet")


def test_folders_of_save_to_disk(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=rows.select(range(8)), test=rows.select(range(8, 10)))
    splits.save_to_disk(tmp_path / "main")
    datasets.load_from_disk(tmp_path / "main/train").map(lambda row: {"more": 1})  # which leaves a cache file there
    assert asked(tmp_path / "main") == asked(tmp_path, subset="main") == list("01234567")
    assert asked(tmp_path, split="train") == asked(tmp_path / "main/train") == list("01234567")
    assert asked(tmp_path / "main", split="test[1:]") == ["9"]
    spec = make_spec(
        data={"train": [{"path": f"{tmp_path}/main"}], "eval": [{"name": "a", "path": f"{tmp_path}/main"}]}
    )
    assert len(load_data(spec, lambda chats: [1] * len(chats), 10**6).eval["a"]) == 2
    with pytest.raises(UserError, match="has the splits train, test"):
        load(tmp_path / "main", split="dev")


def test_hive_partitions_keep_their_columns(tmp_path):
    rows = [{"prompt": "a", "level": 3, "answer": "1/2"}, {"prompt": "b", "level": 4, "answer": "07"}]
    pd.DataFrame(rows).to_parquet(tmp_path, partition_cols=["level", "answer"])
    for path in (tmp_path, tmp_path / "**/*.parquet"):
        assert [prompt.fields for prompt in load(path).train.in_file_order()] == rows


@pytest.mark.parametrize("name", ["a.jsonl.zst", "data/a.arrow", "a.feather", "a.csv.xz", "a.csv.bz2"])
def test_a_data_file_is_not_sought_on_the_hub(name):
    assert not is_hub_id(name)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("https://host/a/rows.jsonl?X-Amz-Credential=KEY/2025/aws4_request&X-Amz-Signature=SECRET", "rows"),
        ("s3://bucket/rows.jsonl?sig=a/SECRET", "rows"),
        ("https://user:SECRET@host", "host"),
        ("https://user:a/SECRET@host/", "host"),
        ("https://host/rows#a/SECRET", "rows"),
        ("s3://bucket/part-?/rows.jsonl", "rows"),
        ("hf://datasets/org/sums@main/rows.csv", "rows"),
        ("data/part-?/rows.jsonl", "rows"),
    ],
)
def test_a_name_holds_no_secret(path, name):
    assert Data(train=[{"path": path}]).source_names == [name]


@pytest.mark.parametrize("content", [None, "", "{broken", '{"prompt": "?"}', "Sums\nprompt,answer\n?,1"])
def test_nothing_that_is_said_of_a_url_holds_its_secrets(content, tmp_path):
    if content is not None:
        (tmp_path / "rows.jsonl").write_text(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            (said,) = load(f"http://me:SECRET_PW@127.0.0.1:{server.server_port}/rows.jsonl?sig=a/SECRET_SIG").notices
        except UserError as error:
            said = str(error)
        server.shutdown()
    assert "rows.jsonl" in said and "SECRET" not in said
