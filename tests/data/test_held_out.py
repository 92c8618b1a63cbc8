"""Held-out rows are never trained on, and leaving them out costs no run its place in the data."""

import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rljob import usercode
from rljob.data.dataset import load_data
from rljob.data.mixture import fingerprint_difference
from rljob.driver.buffer import Ledger, LedgerState
from rljob.errors import UserError
from support.tiny import make_spec

CODE = """
import rljob
def hinted(row): return row | {"prompt": row["prompt"] + " Think first."}
class Game(rljob.Environment): ...
"""
GAME = {"environment": {"class": "mine:Game"}}


def load(train, evaluation=None, begun_with=None, images=None, agent=None, **data):
    train, evaluation = ({"rows": each} if isinstance(each, list) else each for each in (train, evaluation))
    data |= {"train": [train], "eval": [{"name": "test"} | evaluation] if evaluation else []}
    spec = make_spec(data=data, rewards=[{"type": "regex"}], agent=agent or {}, code={"files": {"mine.py": CODE}})
    usercode.install(spec.code, None)
    return load_data(spec, lambda chats, tools=None: [1] * len(chats), 10**6, images=images, begun_with=begun_with)


def trained(*arguments, **options):
    return [prompt.row for prompt in load(*arguments, **options).train.in_file_order()]


def sums(*numbers):
    return [{"prompt": f"What is {number} + 1?", "answer": str(number + 1)} for number in numbers]


def chat(system, question, **columns):
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}], **columns}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_evaluation_prompts_are_left_out_unless_the_job_keeps_them():
    data = load(sums(0, 1, 2, 1), sums(1, 7))
    assert [prompt.row for prompt in data.train.in_file_order()] == [0, 2]
    assert len(data.eval["test"]) == 2
    assert "left out 2 of 4 rows, whose prompts are held out: 2 in the evaluation set test" in data.notices[0]
    kept = load(sums(0, 1, 2, 1), sums(1, 7), keepEvalPrompts=True)
    assert len(kept.train) == 4 and "keeps 2 of 4 rows" in kept.notices[0]
    assert not load(sums(0, 1), sums(10, 11)).notices
    with pytest.raises(UserError, match=r"no row is left to train on.*data.keepEvalPrompts: true"):
        load(sums(0, 1), sums(0, 1, 2))


@pytest.mark.parametrize(
    "evaluation",
    [
        {"rows": [{"prompt": " what is 1  + 1?\n", "answer": "#### 2", "id": 5}]},
        {"rows": [{"question": "What is 1 + 1?"}], "promptField": "question"},
        {"rows": [{"question": "What is 1 + 1?"}], "promptTemplate": "Q: {question}"},
        {"rows": [{"a": 1, "b": 1}], "promptTemplate": "What is {a} + {b}?"},
        {"rows": sums(1), "systemPrompt": "Be brief."},
        {"rows": [chat("Be brief.", "What is 1 + 1?")], "promptTemplate": "{prompt} Box it."},
        {"rows": [{"prompt": "What is 1 + 1?", "tools": [{"name": "add", "parameters": {}}]}]},
        {"rows": [{"prompt": "What is 1 + 1?", "id": 5}], "agent": GAME},
    ],
)
@pytest.mark.parametrize("template", [None, "Solve: {prompt}"])
def test_a_question_is_found_however_it_is_dressed(evaluation, template):
    assert trained({"rows": sums(0, 1, 2), "promptTemplate": template}, evaluation) == [0, 2]


def test_all_columns_of_a_template_count():
    rows = [{"a": 3, "b": 5}, {"a": 5, "b": 3}, {"a": 3, "b": 4}]
    assert trained(rows, rows[:1], promptTemplate="{a} - {b}?") == [1, 2]


def test_a_row_is_found_however_a_transform_words_it(tmp_path):
    path = write(tmp_path / "all.jsonl", sums(0, 1, 2))
    assert trained({"path": path, "transform": "mine:hinted"}, {"path": path, "limit": 1}) == [1, 2]


def test_a_question_that_many_tasks_share_needs_the_same_context():
    stories = [chat(f"Story {number}", "Is it true?", answer=number % 2) for number in range(4)]
    assert trained(stories[:3], stories[2:]) == [0, 1]
    helped = [{"prompt": "Help.", "tools": [{"name": name, "parameters": {}}]} for name in "ab"]
    assert trained(helped, {"rows": helped[:1], "systemPrompt": "Be brief."}) == [1]
    variants = [chat(style, "What is 1 + 1?", answer=2) for style in ("Be brief.", "Be kind.")]
    assert trained([*variants, *sums(5)], sums(1)) == [2]


@pytest.mark.parametrize("shared", [{}, {"prompt": "Play.", "answer": "won"}])
def test_an_environments_rows_are_told_apart_by_their_columns(shared):
    rows = [{"seed": seed} | shared for seed in range(3)]
    assert trained(rows, [{"seed": "1"} | shared, {"seed": 9} | shared], agent=GAME) == [0, 2]
    assert trained(rows, [{"seed": 9} | shared], agent=GAME) == [0, 1, 2]


def test_images_are_told_apart_by_their_content(tmp_path):
    def png(colour):
        Image.new("RGB", (2, 2), colour).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    (tmp_path / "copy.png").write_bytes(png("blue"))
    rows = [{"prompt": "Which colour?", "image": png(colour)} for colour in ("red", "blue", "green")]
    evaluation = [{"prompt": "Which colour?", "image": str(tmp_path / "copy.png")}]
    assert trained(rows, evaluation, images=lambda size: 1, imagesField="image") == [0, 2]


@pytest.mark.parametrize("names", [("train", "heldout"), ("train", "testset"), ("training", "test")])
def test_a_folders_held_out_file_is_left_out_whole(names, tmp_path):
    write(tmp_path / f"{names[0]}.jsonl", sums(0, 1, 2))
    held_out = write(tmp_path / f"{names[1]}.jsonl", sums(3, 4))
    for evaluation in (None, {"path": held_out}, {"path": held_out, "limit": 1}):
        data = load({"path": str(tmp_path)}, evaluation)
        assert [prompt.answer for prompt in data.train.in_file_order()] == ["1", "2", "3"]
        assert "left out 2 of 5 rows" in data.notices[-1]


@given(st.sets(st.integers(0, 9), min_size=1, max_size=9), st.integers(0, 25), st.sets(st.integers(0, 24)))
def test_a_run_that_began_with_them_keeps_its_order_and_skips_them(held_out, cursor, unsettled):
    before = load(sums(*range(10))).train
    data = load(sums(*range(10)), sums(*held_out), begun_with=before.fingerprint)
    assert data.train.fingerprint == before.fingerprint and "skipped from here on" in data.notices[-1]
    unsettled = sorted(position for position in unsettled if position < cursor)
    ledger, handed = Ledger(LedgerState(cursor, tuple(unsettled)), 30, data.train), []
    while ledger.available:
        position = ledger.hand_out()
        handed.append(data.train.prompt(position))
        ledger.settle(position, handed[-1], "trained")
    due = map(before.prompt, [*unsettled, *range(cursor, 30)])
    assert handed == [prompt for prompt in due if prompt.row not in held_out]
    assert ledger.freeze()[1].settled == 30


def test_the_fingerprint_tells_which_rows_were_left_out():
    def fingerprint(*evaluated, rows=4):
        return load(sums(*range(rows)), sums(*evaluated)).train.fingerprint

    assert fingerprint(8) == fingerprint(9) != fingerprint(1) == fingerprint(1, 9) != fingerprint(2)
    assert "restore data.eval" in fingerprint_difference(fingerprint(1), fingerprint(2))
    assert "has other rows" in fingerprint_difference(fingerprint(1), fingerprint(1, rows=5))


def test_a_run_that_has_begun_with_only_evaluation_prompts_goes_on():
    data = load(sums(1, 2), sums(1, 2), begun_with=load(sums(1, 2)).train.fingerprint)
    assert not any(map(data.train.skips, range(4)))
    assert "Their scores are of prompts that were trained on" in data.notices[0]


def _write_rows_that_0_1_0_took(folder):
    def calling(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
        return {"prompt": [{"role": "user", "content": "?"}, *turns], "tools": '[{"name": "f", "parameters": {}}]'}

    write(folder / "calls.jsonl", [calling('{"x": 1}'), calling({"y": None})])
    pq.write_table(pa.Table.from_pylist([calling({"x": 1}), calling({"y": 2})]), folder / "calls.parquet")
    scores = pa.array([0.1, 0.2], pa.float32())
    nested = pa.StructArray.from_arrays([pa.array([2.5, 7], pa.float32()), scores], ["truth", "score"])
    pq.write_table(pa.table({"prompt": ["a", "b"], "more": nested, "raw": [b"x", b"y"]}), folder / "types.parquet")
    (folder / "table.csv").write_text('Sums\n,Prompt,Answer,\n0,"é, or\nnot?",007,\n\n1,b,2,\n', "utf-8-sig")
    pd.DataFrame(sums(0, 1)).assign(level=[3, 4]).to_parquet(folder / "hive", partition_cols=["level"])
    for name, rows in (("train-1", sums(0)), ("train-10", sums(1, 2)), ("train-2", sums(3)), ("test", sums(4))):
        write(folder / f"parts/{name}.jsonl", rows)


AS_RELEASED = [
    ({"path": "calls.jsonl"}, "37825997305a9e1a 10011001"),
    ({"path": "calls.parquet"}, "931e759de2253cb6 10011001"),
    ({"path": "types.parquet", "answerField": "more.truth"}, "31e4c8d11d0127ac 10011001"),
    ({"path": "table.csv", "promptTemplate": "Q: {prompt}", "systemPrompt": "Hi."}, "30d6c49cdce0fe4e 10011001"),
    ({"path": "hive"}, "c024619a19a37fbd 10011001"),
    ({"path": "parts", "split": "train", "limit": 3, "weight": 2}, "7ac995f49dd345d8 21002101"),
    ({"path": "parts/t*", "transform": "mine:hinted"}, "c9347761d1fd74a1 30214302"),
]


@pytest.mark.parametrize(("source", "expected"), AS_RELEASED)
def test_data_keeps_the_fingerprint_and_the_order_that_0_1_0_gave_it(source, expected, tmp_path):
    _write_rows_that_0_1_0_took(tmp_path)
    source = source | {"path": str(tmp_path / source["path"])}
    train = load(source, sums(99), begun_with=load(source).train.rows_fingerprint).train
    order = "".join(str(train.prompt(position).row) for position in range(8))
    assert f"{train.fingerprint[:16]} {order}" == expected
