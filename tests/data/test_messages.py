"""Messages and tools reach the model as they were meant, whatever they were saved in."""

import json
from importlib.util import find_spec
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.data.dataset import load_data
from rljob.errors import UserError
from rljob.models.chat import Chat
from support.scripted_engine import ScriptedEngine, producing, tool_call
from support.tiny import make_spec


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    return [{"role": "user", "content": 'It\'s "hot"?\n'}, *turns]


WEATHER = tool("weather", place={"type": "object", "properties": {"town": {"type": "string"}}})
ADD = tool("add", x={"type": "integer", "default": 1}, y={"type": "array", "items": {"type": "integer"}})
ROWS = [
    {"prompt": calling("weather", {"place": {"town": "Elmford"}}), "tools": [WEATHER], "answer": "7"},
    {"prompt": calling("add", {"x": 3, "y": [4, 5]}), "tools": [ADD, WEATHER], "answer": "7"},
]


def load(source, **data):
    source = {"rows": source} if isinstance(source, list) else {"path": str(source)}
    return load_data(make_spec(data={"train": [source]} | data), lambda chats, tools=None: [1] * len(chats), 10**6)


def first(row, **data):
    return load([{"answer": "7"} | row], **data).train.prompt(0)


def as_json_text(rows):
    return [row | {column: json.dumps(row[column]) for column in ("prompt", "tools")} for row in rows]


def from_parquet(path):
    pq.write_table(pa.Table.from_pylist(ROWS), path)
    return pd.read_parquet(path)


WRITERS = {
    "parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
    "json text in parquet": lambda path: pd.DataFrame(as_json_text(ROWS)).to_parquet(path),
    "json text in csv": lambda path: pd.DataFrame(as_json_text(ROWS)).to_csv(path),
    "python's text in csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "numpy's text in csv": lambda path: from_parquet(path).to_csv(path),
    "json made from arrow": lambda path: datasets.Dataset.from_list(ROWS).to_json(path),
    "save_to_disk": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
    "arrow's json type": lambda path: datasets.Dataset.from_list(ROWS, on_mixed_types="use_json").to_parquet(path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_messages_and_tools_survive(writer, tmp_path):
    WRITERS[writer](tmp_path / "rows")
    prompts = load(tmp_path / "rows").train.in_file_order()
    assert [{"prompt": each.messages, "tools": each.tools, "answer": each.answer} for each in prompts] == ROWS


LEAVES = st.none() | st.booleans() | st.integers() | st.text(st.sampled_from("a'\"\\\n {}[],é"))
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=6)


@settings(max_examples=50)
@given(st.dictionaries(st.text("abc"), VALUES), st.sampled_from([list, json.dumps, repr]), st.integers(0, 2))
def test_any_arguments_arrive_as_an_object_with_their_own_nulls(arguments, save, encodings):
    written = arguments
    for _ in range(encodings):
        written = json.dumps(written)
    assert first({"prompt": save(calling("f", written))}).messages == calling("f", arguments)


@pytest.mark.parametrize(
    "text", ['[{"role": "user", "content": "Hi"}] What is this?', '[{"name": "Al", "role": "cook"}]', "[1, 2]"]
)
def test_other_text_stays_text(text):
    assert first({"prompt": text}).messages == [{"role": "user", "content": text}]


def test_a_template_may_call_the_messages_by_their_column():
    row = {"chat": '[{"role": "user", "content": "Hi"}]'}
    assert first(row, promptField="chat", promptTemplate="{chat}!").messages == [{"role": "user", "content": "Hi!"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": '[{"role": "user", "content": "cut o'}, "looks like messages saved as text"),
        ({"prompt": "[{'role': 'user', 'content': open('x')}]"}, "looks like messages saved as text"),
        ({"prompt": '[{"role": ' + "[" * 10**5}, "looks like messages saved as text"),
        ({"prompt": calling("f", '{"x": ')}, "arguments are not a JSON object"),
        ({"prompt": [{"from": "narrator", "value": "?"}]}, "is from 'narrator'"),
        ({"prompt": [{"from": "gpt", "value": "Hello."}]}, "no message from the human"),
        ({"prompt": "?", "tools": json.dumps([ADD])[:-9]}, "tools are neither valid JSON"),
        ({"prompt": "?", "tools": [ADD, "hammer"]}, "a tool needs a name"),
        ({"prompt": "?", "tools": [{"name": "f", "parameters": "x"}]}, "not a JSON schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_broken_is_named(row, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        first(row)


def test_messages_that_were_encoded_twice():
    messages = [{"role": "user", "content": 'It\'s "hot"?'}]
    assert first({"prompt": json.dumps(json.dumps(messages))}).messages == messages


def test_roles_take_their_usual_names():
    turns = [{"role": role, "content": "?"} for role in ("System", "human", "gpt", "ipython", "USER")]
    prompt = first({"prompt": turns}, systemPrompt="Be brief.")
    assert [message["role"] for message in prompt.messages] == ["system", "user", "assistant", "ipython", "user"]
    with pytest.raises(UserError, match="ends with the assistant's message"):
        first({"prompt": turns[:3]})


def test_sharegpt():
    turns = [
        ("human", ROWS[1]["prompt"][0]["content"]),
        ("function_call", '{"name": "add", "arguments": {"x": 3, "y": [4, 5]}}'),
        ("observation", "7"),
        ("gpt", "It is 7."),
    ]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "system": "Be brief."}
    row["tools"] = json.dumps([ADD["function"]])
    for data in ({}, {"promptField": "conversations"}):
        loaded = load([row], **data)
        prompt = loaded.train.prompt(0)
        assert prompt.messages == [{"role": "system", "content": "Be brief."}, *ROWS[1]["prompt"]]
        assert (prompt.answer, prompt.tools) == ("It is 7.", [ADD])
        assert "without its last reply" in loaded.notices[0] and "the answer is each dialogue's" in loaded.notices[1]
    assert first(row).answer == "7"


@pytest.mark.parametrize(
    "cell",
    [
        ADD,
        [ADD["function"]],
        [json.dumps(ADD)],
        [{"type": "function"} | ADD["function"]],
        [{"name": "add", "description": "Does it.", "input_schema": ADD["function"]["parameters"]}],
        [ADD["function"] | {"parameters": json.dumps(ADD["function"]["parameters"])}],
        [ADD["function"] | {"parameters": ADD["function"]["parameters"]["properties"]}],
    ],
)
def test_tools_take_one_form(cell):
    assert first({"prompt": "?", "tools": cell}).tools == [ADD]
    assert first({"prompt": "?", "apis": cell}, toolsField="apis").tools == [ADD]
    assert first({"prompt": "?", "tools": cell}, toolsField="").tools is None


def test_a_default_may_be_null():
    optional = tool("f", x={"type": "string", "default": None})
    assert first({"prompt": "?", "tools": [optional]}).tools == [optional]


@pytest.mark.parametrize("cell", ["hammer, saw", ["search"], [{"name": "hammer", "weight": 3}], 2])
def test_a_column_that_is_only_called_tools(cell):
    rows = [{"prompt": "?", "answer": "1", "tools": cell}]
    loaded = load(rows)
    assert loaded.train.prompt(0).tools is None and "holds no tool schemas" in loaded.notices[0]
    with pytest.raises(UserError, match=r"data.toolsField needs tool schemas"):
        load(rows, toolsField="tools")


@pytest.mark.parametrize("template", [None, "qwen2_5", "gptoss"])
def test_tools_count_in_a_prompts_length(template, tiny_model):
    templates = Path(find_spec("trl").origin).parent / "chat_templates"
    model = {"chatTemplate": template and (templates / f"{template}.jinja").read_text()}
    rows = [{"prompt": ROWS[1]["prompt"], "answer": "1", "tools": tools} for tools in ([ADD], [], None)]
    spec = make_spec(tiny_model, data={"train": [{"rows": rows}]})
    chat = Chat(spec.model.model_validate({"name": tiny_model} | model))
    length = len(chat.prompt_tokens(ROWS[1]["prompt"], [ADD]))
    assert len(load_data(spec, chat.count_tokens, length).train) == 3
    assert len(load_data(spec, chat.count_tokens, length - 1).train) == 2


TOOLS = """
import rljob

def add(x: int) -> int:
    'Adds one.'
    return x + 1

class Game(rljob.Environment):
    def reset(self, row):
        return "Go."
    def step(self, text):
        return None
"""


@pytest.mark.parametrize(
    ("agent", "turns"),
    [
        ({}, [tool_call("weather")]),
        ({"environment": {"class": "mine:Game"}}, [tool_call("weather")]),
        ({"tools": [{"function": "mine:add"}]}, [tool_call("add", x=1), tool_call("weather")]),
    ],
    ids=["alone", "environment", "tools"],
)
async def test_a_call_of_a_rows_own_tool_ends_the_episode_and_is_scored(agent, turns, tiny_model):
    spec = make_spec(
        tiny_model,
        data={"train": [{"rows": [{"prompt": "?", "tools": [WEATHER, ADD]}]}]},
        agent=agent,
        code={"files": {"mine.py": TOOLS}},
        rewards=[{"type": "regex", "args": {"pattern": "weather"}}],
        rollout={"maxNewTokens": 200},
    )
    engine = ScriptedEngine(spec, turns)
    async with producing(spec, engine) as generate:
        (episode,) = (await generate()).episodes
    shown = engine.chat.decode(engine.seen[0][0])
    assert shown.count('"name": "weather"') == shown.count('"name": "add"') == 1
    assert ("Adds one." in shown) == ("tools" in agent)
    assert (len(engine.seen), episode.reward) == (len(turns), 1)
