from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob import usercode
from rljob.data.dataset import load_data
from rljob.errors import UserError
from rljob.models.chat import Chat
from support.tiny import make_spec

CODE = """
def tidy(row):
    return None if row["n"] == 0 else {"prompt": f"{row['n']}?", "answer": 6 // (row["n"] - 3)}
def needs(completion, answer): ...
def can_do_without(completion, row): ...
"""


def load(rows=None, sections=None, **data):
    spec = make_spec(data={"train": [{"rows": rows}]} | data, code={"files": {"mine.py": CODE}}, **sections or {})
    usercode.install(spec.code, None)
    return load_data(spec, lambda chats: [1] * len(chats), 10**6)


def numbered(count, **source):
    return {"rows": [{"prompt": str(number), "answer": "1"} for number in range(count)], **source}


def test_templates_fill_in_columns_and_leave_latex_alone():
    row = {"q": "{a}", "meta": {"tags": ["x", "y"]}, "answer": ["1", "2"]}
    template = r"{prompt} [{meta.tags.1}] in \boxed{} or \frac{1}{{b}}, \boxed{\frac{1}{2}}, \text{{{q}}}"
    prompt = load([row], promptField="q", promptTemplate=template, systemPrompt="Be brief.").train.prompt(0)
    assert prompt.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": r"{a} [y] in \boxed{} or \frac{1}{b}, \boxed{\frac{1}{2}}, \text{{a}}"},
    ]
    assert (prompt.answer, prompt.fields) == (["1", "2"], row)


def test_a_source_overrides_what_is_set_for_all():
    chat = [{"role": "system", "content": "Own."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    sources = [
        {"rows": [{"prompt": chat, "answer": 1}]},
        {"rows": [{"chat": chat, "gold": 2}], "promptField": "chat", "answerField": "gold", "systemPrompt": ""},
    ]
    prompts = load(train=sources, systemPrompt="All.").train.in_file_order()
    assert [([m["content"] for m in p.messages], p.answer) for p in prompts] == [
        (["All.", "Hi"], 1),
        (["Own.", "Hi"], 2),
    ]


def test_a_transform_changes_or_leaves_out_rows_which_keep_their_numbers():
    data = load([{"n": 0}, {"n": 4}], transform="mine:tidy")
    assert [(prompt.row, prompt.answer) for prompt in data.train.in_file_order()] == [(1, 6)]
    assert data.notices == ["train: the transform left out 1 rows."]


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"n": 3}, {"transform": "mine:tidy"}, r"row 1: data.transform failed: ZeroDivisionError.*mine.py, line 3"),
        ({"promt": "?"}, {}, "Did you mean promt"),
        ({"prompt": "?", "a": {"b": 1}}, {"answerField": "a.c"}, "no column 'a.c'"),
        ({"q": "?"}, {"promptTemplate": "{{ q }}"}, "uses no column"),
        ({"q": "?"}, {"promptTemplate": "{q} in {cm}"}, "no column 'cm'.*double them"),
        ({"prompt": "?", "answer": 1}, {"promptTemplate": r"{prompt} \boxed{answer}"}, "put the column 'answer' into"),
        ({"prompt": " ", "answer": 1}, {"promptTemplate": "Solve: {prompt}"}, "'prompt' is empty"),
        ({"q": "", "answer": 1}, {"promptTemplate": "Solve: {q}"}, "uses is empty"),
        ({"prompt": [{"text": "?"}]}, {}, "needs a role"),
        ({"q": float("nan"), "answer": 1}, {"promptTemplate": "Solve: {q}"}, "'q' is null"),
        ({"prompt": [{"role": "assistant", "content": "4"}]}, {}, "ends with the assistant's message"),
    ],
)
def test_a_bad_row_is_named(row, data, message):
    with pytest.raises(UserError, match=message):
        load([row], **data)


def test_an_answer_is_needed_only_where_a_reward_asks_for_it():
    def with_reward(name):
        return load([{"prompt": "?"}], {"rewards": [{"type": "python", "function": f"mine:{name}"}]})

    assert with_reward("can_do_without").train.prompt(0).answer is None
    with pytest.raises(UserError, match="no column 'answer'"):
        with_reward("needs")


def test_exactly_the_long_prompts_are_dropped(tiny_model):
    rows = [{"prompt": letter * length, "answer": "1"} for length in range(1, 60) for letter in "a€"]
    spec = make_spec(tiny_model, data={"train": [{"rows": rows}], "maxPromptTokens": 60})
    chat = Chat(spec.model)
    lengths = [len(chat.prompt_tokens([{"role": "user", "content": row["prompt"]}])) for row in rows]
    for longest in (1000, 50):
        data = load_data(spec, chat.count_tokens, longest)
        kept = [index for index, length in enumerate(lengths) if length <= min(60, longest)]
        assert [prompt.row for prompt in data.train.in_file_order()] == kept
        assert f"dropped {len(rows) - len(kept)} of {len(rows)} rows" in data.notices[0]
    with pytest.raises(UserError, match="every prompt is over 5 tokens"):
        load_data(spec, chat.count_tokens, 5)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(0, 10**12), st.booleans())
def test_each_row_comes_once_in_every_epoch(sizes, epoch, shuffle):
    train = load(train=[numbered(size) for size in sizes], shuffle=shuffle).train
    prompts = [train.prompt(epoch * len(train) + index) for index in range(len(train))]
    order, in_files = [(p.source, p.row) for p in prompts], [(p.source, p.row) for p in train.in_file_order()]
    assert sorted(order) == sorted(in_files) if shuffle else order == in_files
    assert {prompt.epoch for prompt in prompts} == {epoch}


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 10)), min_size=2, max_size=4))
def test_weights_are_shares_and_no_row_comes_twice_in_its_sources_epoch(sources):
    train = load(train=[numbered(size, weight=weight, name=str(i)) for i, (size, weight) in enumerate(sources)]).train
    prompts = [train.prompt(position) for position in range(60)]
    assert len({(prompt.source, prompt.epoch, prompt.row) for prompt in prompts}) == 60
    counts = Counter(prompt.source for prompt in prompts)
    for index, (_, weight) in enumerate(sources):
        assert counts[str(index)] == pytest.approx(60 * weight / sum(w for _, w in sources), abs=2)


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        train = load(train=[numbered(20)], sections={"training": {"seed": seed}}).train
        return [train.prompt(20 * epoch + index).row for index in range(20)]

    assert order(0, 0) == order(0, 0) != order(0, 1)
    assert order(0, 0) != order(1, 0)


def test_names_and_the_fingerprint_do_not_depend_on_the_folder(tmp_path):
    def load_from(folder, answer):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "my sums.v2.csv").write_text(f"prompt,answer\n?,{answer}\n")
        return load(
            train=[{"path": str(path)}] * 2,
            eval=[{"path": str(path)}, numbered(answer), numbered(1, name="x")],
            keepEvalPrompts=True,
        )

    here, there, changed = load_from("a", 1), load_from("b", 1), load_from("c", 2)
    assert here.train.fingerprint == there.train.fingerprint != changed.train.fingerprint
    assert [prompt.source for prompt in here.train.in_file_order()] == ["my-sums", "my-sums-2"]
    assert list(here.eval) == ["my-sums-3", "eval", "x"]
