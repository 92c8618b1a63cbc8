"""Files as people save them give the rows that clean ones do, or a message with the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob import usercode
from rljob.data import formats, tables
from rljob.data.dataset import load_data
from rljob.errors import UserError
from rljob.storage import Folder
from support.tiny import make_spec

ROWS = [
    {"prompt": "Combien coûte un café, à 2 € pièce?", "answer": "007"},
    {"prompt": 'Say "no"; twice,\nplease', "answer": "NA"},
    {"prompt": "1/2 | 3", "answer": "1.10"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "answer"), before=(), after=(), rows=ROWS):
    text = io.StringIO()
    cells = [[*before, *row.values(), *after] for row in rows]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def saved(method, **options):
    file = io.BytesIO()
    getattr(pd.DataFrame(ROWS), method)(file, **options)
    return file.getvalue()


def arrow_stream():
    file, rows = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write(rows)
    return file.getvalue()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def damaged(content):
    middle = len(content) // 2
    return content[:middle] + bytes(8) + content[middle + 8 :]


def load(path, **source):
    code = {"files": {"mine.py": "def priced(row): return {'prompt': '?', 'answer': row['price']}"}}
    spec = make_spec(data={"train": [{"path": str(path), **source}]}, code=code)
    usercode.install(spec.code, None)
    return load_data(spec, lambda chats: [1] * len(chats), 10**9)


def read(path, **source):
    prompts = load(path, **source).train.in_file_order()
    return [{"prompt": prompt.messages[0]["content"], "answer": prompt.answer} for prompt in prompts]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAME = {
    "clean.jsonl": LINES,
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "lines.txt": LINES,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\r\n \r\n") + "{}",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.splitlines()),
    "capitals.jsonl": LINES.replace('"prompt"', '"Prompt "'),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked.csv": table().encode("utf-16-le"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "packed.csv.bz2": bz2.compress(table().encode()),
    "packed.csv.xz": lzma.compress(table().encode("utf-16")),
    "frames.jsonl.zst": zstd(LINES[:50]) + zstd(LINES[50:]),
    "pandas.parquet.gz": saved("to_parquet", compression="gzip"),
    "packed.parquet.gz": gzip.compress(saved("to_parquet")),
    "pandas.feather": saved("to_feather"),
    "pandas-table.json": saved("to_json", orient="table"),
    "stream.arrow": arrow_stream(),
    "late-accent.jsonl": "\n" * 300_000 + LINES,
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": table(";").replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": table().replace("\n", "\r"),
    "tabs.csv": table("\t"),
    "pipes.csv": table("|"),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Questions, final,\nExported on Monday\n,\n\n" + table() + ",\n\n",
    "title-with-a-comma.csv": "Sums, autumn term\n" + table(),
    "preamble.csv": "Exported,2024-01-01\nBy,Ann\n\n" + table(),
    "title-is-a-column.csv": "Prompt\n" + table(),
    "headers.csv": table(header=(" PROMPT", "Answer ")),
    "index.csv": table(header=("", "prompt", "answer"), before=["0"]),
    "trailing.csv": table(header=("prompt", "answer", "", ""), after=[""]),
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "joined-capitals.csv": table(rows=ROWS[:1]) + table(header=("Prompt", "ANSWER"), rows=ROWS[1:]),
    "table.json": table(),
    "spaced.csv": "prompt, answer\n"
    + table().partition("\n")[2].replace(",007", ", 007").replace(",NA", ", NA").replace(",1.10", ", 1.10"),
    "my data [v2] (1)*::é#%20.CSV": table(),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows_however_they_were_saved(name, tmp_path):
    assert read(write(tmp_path / name, SAME[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nok,1\n\nHi, you,2\n", "a.csv, line 4: the row has 3 cells.*quotes"),
        ("a.csv", "prompt,answer,\nHow many?,1,200\n", "line 2: the row has 3 cells"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nTotal: 1 row\n', "line 4: the row has 1 cells"),
        ("a.csv", 'prompt,answer\nok,1\n"open,2\nok,3\n', "line 3: a cell's quotes do not match"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "line 1: two columns are named 'answer'"),
        ("a.csv", "prompt,Answer,ANSWER\na,1,2\n", "both 'Answer' and 'ANSWER'"),
        ("a.csv", "prompt,answer\na, \n", "line 2: 'answer' is empty, but the exact reward needs"),
        ("a.csv", "question;answer\na;1\n", "line 2: there is no column 'prompt'.*columns are question, answer"),
        ("a.tsv", 'prompt\tanswer\n"Hi\t1\nok\t2\nSize 5"\t3\n', "line 2: a cell starts with"),
        ("a.csv", "q,a\nx,1\nA cue?,prompt\ny,2\n", "line 2: there is no column 'prompt'.*columns are q, a"),
        ("a.csv", "q,a\nA reply?,answer\ny,2\n", "line 2: there is no column 'prompt'.*columns are q, a"),
        ("a.csv", "prompt,answer\n", "it has no rows"),
        ("a.csv", "", "it has no rows"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES.encode(), mtime=0)), "NUL characters.* in UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "Save the sheet as CSV"),
        ("a.parquet", b"PAR1 cut off", "cannot read"),
        ("a.jsonl.gz", damaged(gzip.compress(LINES.encode(), mtime=0)), "cannot read .*a.jsonl.gz"),
        ("a.jsonl.xz", damaged(lzma.compress(LINES.encode())), "cannot read .*a.jsonl.xz"),
        ("a.jsonl.bz2", damaged(bz2.compress(LINES.encode())), "cannot read .*a.jsonl.bz2"),
        ("a.jsonl.zst", zstd(LINES)[:-5], "cannot read .*a.jsonl.zst"),
        ("a.arrow", arrow_stream()[:-50], "cannot read"),
        ("a.jsonl", LINES.encode() * 9 + b'{"prompt": "it\x92s"}', "line 28 is not utf-8 text"),
        ("a.csv", "1 + 1?,2\n" + table(), "line 1 is as wide as the table, but stands above the header on line 2"),
        ("a.csv", "prompt,answer,note\nWhat is 1,000 / 8?,125\n", "line 2: 1,000 looks like one number"),
        ("a.csv", "prompt,answer,note\nIf x = 2, what is 3x?,6\n", "line 2: If x = 2, what .* one sentence"),
        ("a.csv", "prompt,answer,note\nHi, you,1\nWhy?,2\n", "line 3: the row has 2 cells, but the header has 3"),
        ("a.csv", 'prompt,answer\n"Hi,1\nok,2\nSize 5",3\n', "line 2: a cell starts with"),
        ("a.csv", 'id;prompt;answer\n1;"Hi, you;1\n2;Size 5";3\n', "line 2: a cell starts with"),
        *(
            ("a.json", saved("to_json", orient=orient), 'holds a whole table.*orient="records"')
            for orient in ("columns", "index", "split")
        ),
        ("a.json", json.dumps(pd.DataFrame(ROWS).to_dict("list")), "holds a whole table"),
        ("a.jsonl", LINES + "{'prompt': 1}\n" + LINES, "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "cut', "line 4: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "a"}', "line 4: there is no column 'answer'"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', "'answer' is empty"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "answer": 2}', "line 1: the key 'answer' appears twice"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": 1}', "surrogate"),
        ("a.jsonl", '{"prompt": 3, "answer": 1}', "a prompt is text or a list of messages"),
        ("a.jsonl", '"just text"', "should be a JSON object"),
        ("a.json", json.dumps(ROWS)[:-1], "cut off"),
        pytest.param("a.jsonl", '{"a":' * 10**5, "nested too deeply", id="deep"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_what_is_ambiguous_is_named(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("opening", ['{"prompt": "', "prompt,answer\n", 'prompt,answer\n"'])
def test_a_huge_row_is_refused(opening, tmp_path):
    with pytest.raises(UserError, match="over the limit of 16 MiB"):
        read(write(tmp_path / "rows", opening + "x" * 40 * 2**20))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in ("A café costs £3. What’s two?", "It’s 5°C", "€5 + €3?", "½ of 8?")),  # noqa: RUF001
        ("cp1250", "Ile jabłek zostało w koszyku, jeśli Małgosia zjadła pięć, a później dołożyła sześć?"),
        ("cp1251", "Сколько яблок осталось в корзине, если Маша съела пять?"),
        ("mac_roman", "Combien de pommes reste-t-il à Hélène après le déjeuner, si elle en a déjà mangé deux?"),
        ("gbk", "篮子里有十个苹果，小明吃了三个，请问现在还剩下多少个苹果？"),  # noqa: RUF001
        ("shift_jis", "かごにりんごが十個あります。三個食べると、残りはいくつになりますか。"),
    ],
    ids=lambda value: value[:9] if value.isascii() else "",
)
def test_another_encoding_is_read_and_announced(encoding, text, tmp_path):
    rows = [{"prompt": "What is 2 + 2?", "answer": "4"}, {"prompt": text, "answer": "4"}]
    path = write(tmp_path / "a.csv", table(rows=rows).encode(encoding))
    assert read(path) == rows
    assert "is not UTF-8, and was read as" in load(path).notices[0]


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "Where is Łódź?"), ("shift_jis", "二足す二はいくつですか")])
def test_an_encoding_that_cannot_be_told_must_be_named(encoding, text, tmp_path):
    rows = [{"prompt": text, "answer": "2"}]
    path = write(tmp_path / "a.csv", table(rows=rows).encode(encoding))
    with pytest.raises(UserError, match=r"line 2 is not utf-8 text.*`encoding`"):
        read(path)
    assert read(path, encoding=encoding) == rows


MISLEADING = st.sampled_from(["~{<:Ky2;S~}", "+AGEAYgBj-", '<meta charset="gbk">', "# coding: cp1251\n", "\x1b$B"])


@settings(max_examples=50)
@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1)) | MISLEADING).map("".join))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    rows = [{"prompt": f"a{text}", "answer": "1"}]
    path = write(tmp_path_factory.getbasetemp() / "any.jsonl", json.dumps(rows[0], ensure_ascii=False))
    assert read(path) == rows


def test_what_is_above_the_header_is_named(tmp_path):
    assert "above the header on line 2: ['Sums']" in load(write(tmp_path / "a.csv", "Sums,\n" + table())).notices[0]


@pytest.mark.parametrize(
    "prompt", ["Given a, b\nfind x", "Dear Bob,\nhow many?", "Rows:\na,b\n1,2\nSum?", "Is it 1,000 or not?"]
)
def test_quoted_commas_and_line_breaks_are_one_cell(prompt, tmp_path):
    rows = [{"prompt": prompt, "answer": "100 apples"}]
    assert read(write(tmp_path / "a.csv", table(rows=rows))) == rows
    assert read(write(tmp_path / "b.csv", table(header=("prompt", "answer", "note"), after=[""], rows=rows))) == rows


def test_a_wide_table_takes_linear_time(tmp_path):
    columns = [f"c{number}" for number in range(50_000)]
    path = write(tmp_path / "a.csv", table(header=["prompt", "answer", *columns], after=columns, rows=ROWS[:1]))
    start = time.process_time()
    assert read(path) == ROWS[:1]
    assert time.process_time() - start < 5


TEXT = st.text(st.sampled_from('ab1 ,;|\t\n"\\{}[]é€'), min_size=1).filter(str.strip)
ANY_ROWS = st.lists(st.fixed_dictionaries({"prompt": TEXT, "answer": TEXT}), min_size=1, max_size=5)


@settings(max_examples=200)
@given(ANY_ROWS, st.sampled_from(",;\t|"))
def test_any_table_comes_back_as_it_was_written(rows, separator):
    rows = [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows]
    found = tables.read_table(io.StringIO(table(separator, rows=rows)), "a", ["prompt", "answer"], [])
    try:
        assert [row for _, row in found] == rows
    except UserError as error:
        assert "look like rows" in str(error)
        assert any(separator in cell and "\n" in "".join(row.values()) for row in rows for cell in row.values())


@given(ANY_ROWS, st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_json_is_read_alike_wherever_a_block_ends(rows, block, indent, as_list):
    rows = [row | {"more": [True, None, -1.5e-7]} for row in rows]
    text = json.dumps(rows, indent=indent) if as_list else "\n".join(json.dumps(row, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_BLOCK", block)
        found = list(formats.read_json(io.StringIO(text), "a", ["prompt"]))
    assert [row for _, row in found] == rows
    assert all("{" in text.split("\n")[line - 1] for line, _ in found)


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        (pa.array([1234.56], pa.float32()), 1234.56),
        (pa.array([[0.1, 7]], pa.list_(pa.float32())), [0.1, 7]),
        (pa.array([2.0**-14]), 2.0**-14),
        (pa.array([b"caf\xc3\xa9"]), "café"),
        (pa.array([[b"1", b"2"]]), ["1", "2"]),
        (pa.array(['"1/2"'], pa.json_()), "1/2"),
    ],
)
def test_answers_in_parquet_are_as_they_were_typed(stored, meant, tmp_path):
    nested = pa.StructArray.from_arrays([stored], ["truth"])
    pq.write_table(pa.table({"prompt": [b"?"], "answer": stored, "more": nested}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"prompt": "?", "answer": meant}]
    prompt = load(tmp_path / "a.parquet", answerField="more.truth").train.prompt(0)
    assert prompt.answer == prompt.fields["more"]["truth"] == meant


@pytest.mark.parametrize(("stored", "meant"), [(pa.array([1234.56], pa.float32()), 1234.56), ([b"1"], "1")])
def test_so_are_answers_that_a_transform_picks(stored, meant, tmp_path):
    pq.write_table(pa.table({"price": stored}), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet", transform="mine:priced").train.prompt(0).answer == meant


def test_two_columns_of_one_name_in_parquet(tmp_path):
    pq.write_table(pa.table([["?"], ["1"], ["2"]], ["prompt", "answer", "answer"]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="two columns are named 'answer'"):
        read(tmp_path / "a.parquet")


def test_parquet_in_verls_layout(tmp_path):
    messages = [{"role": "user", "content": "1 + 1?"}]
    row = {"data_source": "sums", "prompt": messages, "reward_model": {"style": "rule", "ground_truth": "2"}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    prompt = load(tmp_path / "train.parquet", answerField="reward_model.ground_truth").train.prompt(0)
    assert (prompt.messages, prompt.answer, prompt.fields) == (messages, "2", row)


def test_files_on_s3(s3):
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), parquet)
    Folder(s3).write("rows/0.csv", table(rows=ROWS[:1]).encode())
    Folder(s3).write("rows/1.parquet", parquet.getvalue())
    assert read(f"{s3}/rows/*") == read(f"{s3}/rows") == ROWS
    assert read(f"{s3}/rows", split="train[1:]") == ROWS[1:]
    with pytest.raises(UserError, match="there is no file"):
        read(f"{s3}/rows/2.csv")


def test_a_hub_dataset(tmp_path, monkeypatch):
    """The library loads a folder with a hub repository's layout, in place of the download."""
    import datasets

    card = "configs:\n- config_name: main\n  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]"
    write(tmp_path / "org" / "README.md", f"---\n{card}\n---\n")
    write(tmp_path / "org" / "a.jsonl", LINES)
    write(tmp_path / "org" / "b.jsonl", json.dumps(ROWS[0]))
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def from_folder(name, *arguments, **options):
        return load_dataset(str(tmp_path / name.partition("/")[0]), *arguments, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert read("org/set", subset="main") == ROWS
    assert read("org/set", subset="main", split="test") == ROWS[:1]
    with pytest.raises(UserError, match="loading it from the hub failed"):
        read("org/set", subset="other")
