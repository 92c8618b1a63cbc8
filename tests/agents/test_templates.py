"""Reasoning, turn ends, tool calls and control tokens, under the published chat templates that trl installs."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from rljob.consumer.export import write_description
from rljob.core.episode import SamplingParams
from rljob.core.reasoning import after_reasoning
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.models.loading import empty_model
from rljob.models.tool_calls import ToolCall
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob.storage import Folder
from rljob_api.model import Model
from support import family_table
from support.scripted_engine import ScriptedEngine, producing
from support.tiny import make_spec

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
TAG = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|</?think>|</?(?:assistant|user)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
TURN_ENDS = {
    "cohere2": "<|END_RESPONSE|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "diffusion_gemma|gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava_next|mistral": "</s>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def family(tiny_model, tmp_path_factory):
    """A base model of a template's family: its tags are tokens, and its EOS ends a document."""

    def write(name, special=True, eos="</s>", template=None, adds_bos=False):
        folder = tmp_path_factory.mktemp("family")
        shutil.copy(f"{tiny_model}/config.json", folder)
        tokenizer = AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text() if name else None
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
        tokenizer.add_tokens(sorted(set(TAG.findall(tokenizer.chat_template or ""))), special_tokens=special)
        if adds_bos:
            bos = [("<s>", tokenizer.bos_token_id)]
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
        tokenizer.save_pretrained(folder)
        return Model.model_validate({"name": str(folder), "chatTemplate": template})

    return write


def rendered(chat, messages, **options):
    return chat.tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template(name, family):
    chat = Chat(family(name))
    assert chat.turn_end == next(end for prefix, end in TURN_ENDS.items() if re.match(prefix, name))

    added = chat.tokenizer.get_added_vocab()
    hostile = f"Say {' '.join(tag for tag in added if 'think' not in tag.lower())} now"
    honest, tokens = chat.prompt_tokens(user("Say now")), chat.prompt_tokens(user(hostile))
    assert [token for token in tokens if token >= 256] == [token for token in honest if token >= 256]
    assert "Say now" in chat.decode(honest)
    assert chat.count_tokens([user(hostile), user("Say now")]) == [len(tokens), len(honest)]
    if not name.startswith("muse_spark"):  # which escapes tags itself
        assert hostile in chat.decode(tokens)

    between = chat.decode(chat.observation_tokens(user("Sure?"), chat.turn_end), special=True)
    assert "Sure?" in between
    assert not between.lstrip().startswith(chat.turn_end)
    check_a_turn_to_learn(chat)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "deepseek_r1_distill", "deepseekv4_1_flash", "llama3"])
def test_reasoning_in_a_turn_to_learn_is_kept_once(name, family):
    chat = Chat(family(name))
    context, reply = chat.turn_tokens([*user("?"), {"role": "assistant", "content": "<think>So.</think>Yes."}], [], [])
    assert "".join(chat.completion(reply, chat.opened_reasoning(context)).split()) == "<think>So.</think>Yes."


def check_a_turn_to_learn(chat):
    messages = [*user("One?"), {"role": "assistant", "content": "First."}, *user("Two?")]
    context, reply = chat.turn_tokens([*messages, {"role": "assistant", "content": "Second."}], [], [])
    assert context == chat.prompt_tokens(messages)
    assert chat.completion(reply, chat.opened_reasoning(context)).strip().endswith("Second.")
    assert reply[-1] in (chat.turn_end_token, chat.tokenizer.eos_token_id) and "Two?" not in chat.decode(reply)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_5_think", "qwen3_thinking_2507", "glm4moe", "glm5", "deepseekv4_1_flash", "laguna_v4"),
        *("nemotron_3_nano", "lfm2_2_5", "gptoss", "mistral_medium_3_5", "diffusion_gemma", "inkling", "muse_glimmer"),
    ],
)
def test_a_reward_sees_where_reasoning_ends(name, special, family):
    """The turn is what the template itself writes for a message with reasoning."""
    chat = Chat(family(name, special or name == "inkling"))
    thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Maybe 12.")
    prompt = chat.prompt_tokens(user("?"))
    whole = chat.encode(rendered(chat, [*user("?"), {"role": "assistant", "content": "It is 15.", **thoughts}]))
    assert whole[: len(prompt)] == prompt
    turn = chat.decode(whole[len(prompt) :], special=True).partition(chat.turn_end)[0]
    opened = chat.opened_reasoning(prompt)

    completion = chat.completion(chat.encode(turn), opened)
    assert re.fullmatch(r"\s*<think>\s*Maybe 12.\s*</think>\s*It is 15.\s*", completion), completion
    cut_off = chat.completion(chat.encode(turn.partition("12.")[0] + "12"), opened)
    assert "Maybe 12" in cut_off
    assert not after_reasoning(cut_off).strip()


def test_reasoning_that_the_template_closes_is_not_open(family):
    chat = Chat(family("qwen3_5_nothink"))
    assert chat.opened_reasoning(chat.prompt_tokens(user("Use <think>"))) == ""


def test_a_template_may_begin_the_reasoning_with_words(family):
    chat = Chat(family(None, template=PLAIN + " A: <think>Well,"))
    assert chat.opened_reasoning(chat.prompt_tokens(user("?"))) == "<think>Well,"
    chat = Chat(family(None, template=PLAIN + " A:"))
    assert chat.opened_reasoning(chat.prompt_tokens(user("Use <think>."))) == ""


def test_a_prompt_may_name_the_reasoning_tags_but_a_tool_may_not(family):
    chat = Chat(family("qwen3"))
    tag = chat.tokenizer.convert_tokens_to_ids("<think>")
    assert tag in chat.prompt_tokens(user("Reason in <think> tags."))
    assert tag not in chat.text_tokens("<think>")


def test_roles_that_are_not_marked_special_are_control_tokens_too(family):
    chat = Chat(family("deepseek_r1_distill", special=False))
    role = "<｜Assistant｜>"  # noqa: RUF001
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": role}}}
    talk = [*user(f"a{role}b"), {"role": "assistant", "content": "", "tool_calls": [call]}, *user("?")]
    clean = [*user("ab"), talk[1] | {"tool_calls": [call | {"function": {"name": "f", "arguments": {}}}]}, *user("?")]
    token = chat.tokenizer.convert_tokens_to_ids(role)
    assert chat.prompt_tokens(talk).count(token) == chat.prompt_tokens(clean).count(token)


@pytest.fixture(scope="module")
def chatml(family):
    return Chat(family("qwen2_5"))


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_", "start|>", "<", "</s>", "<s>", " ", "é", "\n"])).map("".join))
def test_any_text_stays_text(chatml, text):
    tokens = chatml.text_tokens(text)
    assert max(tokens, default=0) < 256
    assert chatml.decode(tokens, special=True) == text


@pytest.mark.parametrize("template", [PLAIN, "{{ bos_token }}" + PLAIN, (FOLDER / "qwen2_5.jinja").read_text()])
@pytest.mark.parametrize("prompt", ["Two and two?", "<s>Two and two?"])
def test_a_base_model_gets_one_bos(template, prompt, family):
    chat = Chat(family(None, template=template, adds_bos=True))
    tokens = chat.prompt_tokens(user(prompt))
    assert tokens[0] == chat.tokenizer.bos_token_id
    assert tokens.count(tokens[0]) == 1
    assert chat.count_tokens([user(prompt)]) == [len(tokens)]


def test_an_exported_base_model_gets_its_bos_and_stops_as_in_training(family, tmp_path):
    model = family(None, eos="<|im_start|>", template=PLAIN.replace("}}", "}}<|im_end|>"), adds_bos=True)
    config = json.loads(Path(model.name, "config.json").read_text())
    Path(model.name, "config.json").write_text(json.dumps(config | {"eos_token_id": 256}))
    write_description(Folder(str(tmp_path)), model, empty_model(model, torch.float32), torch.float32, {})
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(user("Hi"), add_generation_prompt=True)
    assert served["input_ids"] == Chat(model).prompt_tokens(user("Hi"))
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [256, 257]


def test_sentencepiece_puts_no_space_before_an_observation(tiny_model, tmp_path):
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate("▁\n?x")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    template = "{% for m in messages %}{{ m.content }}</s>\n{% endfor %}"
    chat = Chat(Model.model_validate({"name": str(tmp_path), "chatTemplate": template}))
    pieces = chat.tokenizer.convert_ids_to_tokens
    assert pieces(chat.observation_tokens(user("x"), "</s>")) == ["\n", "x", "</s>", "\n"]
    assert pieces(chat.text_tokens("x")) == ["x"]


def test_no_bos_is_added_where_the_tokenizer_adds_none(family):
    chat = Chat(family(None, template=PLAIN))
    assert chat.decode(chat.prompt_tokens(user("a<|im_end|>b")), special=False) == "a<|im_end|>b"


def test_a_prompt_that_is_formatted_already_keeps_its_tokens(family):
    chat = Chat(family(None, template=PLAIN))
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert chat.prompt_tokens(user(text)) == chat.tokenizer.encode(text)


def test_earlier_calls_reach_a_model_whose_template_knows_of_none(family):
    chat = Chat(family("smollm2"))
    call = {"type": "function", "function": {"name": "weather", "arguments": {"town": "Elmford"}}}
    talk = [*user("?"), {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    assert '{"name": "weather", "arguments": {"town": "Elmford"}}' in chat.decode(chat.prompt_tokens(talk))


async def test_the_engine_stops_at_the_token_that_a_request_names(tiny_model):
    engine = await start_engine(make_spec(tiny_model), torch.device("cpu"))
    free = await engine.generate(Request([1, 2], SamplingParams(8, 1.0), seed=0))
    ended = await engine.generate(Request([1, 2], SamplingParams(8, 1.0), seed=0, end_tokens=[free.tokens[3]]))
    await engine.close()
    assert (ended.tokens, ended.stop_reason) == (free.tokens[:4], "end")


ASKER = """
class Asker:
    def step(self, text):
        return [{"role": "user", "content": "Sure?"}]
"""


async def play(model, turns, end=None, **sections):
    spec = make_spec(rollout={"maxNewTokens": 400}, **sections).model_copy(update={"model": model})
    engine = ScriptedEngine(spec, turns, end)
    async with producing(spec, engine) as generate:
        (episode,) = (await generate()).episodes
    return episode, engine.chat.decode(episode.tokens, special=True)


async def test_a_template_of_plain_text_ends_a_turn_where_the_user_would_speak(family):
    template = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}Assistant:"
    agent = {"environment": {"class": "asker:Asker"}, "maxTurns": 2}
    sections = {"agent": agent, "code": {"files": {"asker.py": ASKER}}}
    episode, text = await play(family(None, template=template), [" 2\n\nUser:", " 1\n\nUser:"], **sections)
    assert text == " 2\n\nUser: Sure?\n\nAssistant: 1\n\nUser:"
    assert (episode.completion, episode.reward) == (" 1\n", 1)


@pytest.mark.parametrize(
    ("turn", "end"),
    [
        ("{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}{{ '\\n' }}", "\nQ:"),
        ("{{ m.content }}\nAnswer: ", ""),
    ],
)
def test_a_text_ends_a_turn_only_if_it_is_the_users(turn, end, family):
    assert Chat(family(None, template="{% for m in messages %}" + turn + "{% endfor %}")).turn_end == end


async def test_a_turn_that_ends_with_two_tokens_is_not_closed_again(family):
    sections = {
        "agent": {"environment": {"class": "asker:Asker"}, "maxTurns": 2},
        "code": {"files": {"asker.py": ASKER}},
    }
    end = "<|END_OF_TURN_TOKEN|>"
    _, text = await play(family("cohere2", eos=end), ["A<|END_RESPONSE|>", "B<|END_RESPONSE|>"], **sections)
    assert text.startswith(f"A<|END_RESPONSE|>{end}<|START_OF_TURN_TOKEN|><|USER_TOKEN|>Sure?{end}")


@pytest.mark.parametrize(("turn", "reward"), [("So 1", 0), ("1", 0), ("Hm.\n</think>\n\n1", 1)])
async def test_reasoning_that_the_template_opens_holds_no_result(turn, reward, family):
    rewards = [{"type": "regex", "args": {"pattern": r"\A<think>.*</think>\s*1\Z"}}]
    episode, _ = await play(family("qwen3_thinking_2507"), [turn], "<|im_end|>", rewards=rewards)
    assert episode.completion == episode.messages[-1]["content"] == f"<think>\n{turn}"
    assert episode.reward == reward


PARAMETERS = {
    "type": "object",
    "$defs": {"Point": {"type": "object"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "share": {"type": "number"},
        "flag": {"type": "boolean"},
        "names": {"type": "array", "items": {"type": "string"}},
        "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
    },
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}}]
TEXTS = st.lists(
    st.sampled_from(["\n", "  ", "007", "true", "null", "'", '"', "é", "{", "<b>", "<think>", "a</parameter>b"])
    | st.sampled_from(["a</function>b", "a</tool_call>b", "\\n"]),
    max_size=5,
).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {"text": TEXTS},
    optional={
        "count": st.integers(),
        "share": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "names": st.lists(TEXTS, max_size=2),
        "point": st.none() | st.fixed_dictionaries({"x": st.booleans()}),
    },
)


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.match("qwen(2_5(?!_vl)|3)|nemotron|llama3_1$|llama3_2", name)]
)
def test_arguments_arrive_as_the_template_wrote_them(name, family):
    chat = Chat(family(name, special=False))
    template = chat.response_template()

    @settings(max_examples=25)
    @given(ARGUMENTS)
    def round_trip(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        whole = rendered(chat, [*user("?"), {"role": "assistant", "content": "", "tool_calls": [call]}], tools=TOOLS)
        turn = re.split("assistant(?:<.end_header_id.>)?\n", whole)[-1].partition(chat.turn_end)[0]
        (found,) = tool_calls.parse(chat.after_reasoning(chat.encode(turn), ""), template, TOOLS)
        assert found.arguments == arguments
        assert list(map(type, found.arguments.values())) == list(map(type, arguments.values())) or "share" in arguments

    round_trip()


OWN_FORMATS = [
    name
    for name in TEMPLATES
    if re.match("gptoss|glm|deepseekv(?!3_v3)|gemma4|mistral_(large|medium)|olmo3_instruct", name)
]


def calling(*arguments):
    functions = [{"name": "f", "arguments": each} for each in arguments]
    calls = [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize("model_type", family_table.TOOL_CALLS.cases())
def test_each_familys_calls_are_read(model_type, family):
    chat = Chat(family(family_table.TEMPLATES[model_type]))
    context, turn = chat.turn_tokens([*user("?"), calling({"count": 2})], TOOLS, [])
    text = chat.after_reasoning(turn[:-1], chat.opened_reasoning(context))
    assert tool_calls.parse(text, chat.response_template(), TOOLS) == [ToolCall("f", {"count": 2})]


@pytest.mark.parametrize("name", OWN_FORMATS)
def test_calls_in_a_familys_own_format(name, family):
    """The turn is the template's own for the calls, and what follows it must be the template's own for the results."""
    chat = Chat(family(name))
    count = 1 if name == "gptoss" else 2

    @settings(max_examples=5)
    @given(st.lists(ARGUMENTS | st.just({}), min_size=count, max_size=count))
    def round_trip(arguments):
        # These templates write text as it is, and older ones for Gemma write Python's None, which nothing reads.
        assume("<think>" not in str(arguments) and not (name.startswith("gemma") and "None" in str(arguments)))
        context, turn = chat.turn_tokens([*user("?"), calling(*arguments)], TOOLS, [])
        assert turn[-1] in (*chat.end_tokens, chat.tokenizer.eos_token_id)
        text = chat.after_reasoning(turn[:-1], chat.opened_reasoning(context))
        found = tool_calls.parse(text, chat.response_template(), TOOLS)
        assert [(call.name, call.arguments) for call in found] == [("f", each) for each in arguments]

    round_trip()

    message = calling(*[{"count": 1}] * count)
    results = [{"role": "tool", "name": "f", "tool_call_id": f"call0000{n}", "content": f"R{n}"} for n in range(count)]
    context, _ = chat.turn_tokens([*user("?"), message], TOOLS, [])
    assert "Does." in chat.decode(context) and '<tool_call>\n{"name' not in chat.decode(context, special=True)
    end = chat.call_end or chat.turn_end
    heard = chat.decode(chat.observation_tokens(results, end), special=True)
    whole = chat.decode(chat.prompt_tokens([*user("?"), message, *results], TOOLS), special=True)
    assert whole.endswith(end + heard) and heard.count("R0") == 1
    for other in ("", chat.turn_end):  # a stop text, or the end of an ordinary turn
        assert "R0" in chat.decode(chat.observation_tokens(results, other))
    assert tool_calls.parse("It is f(x=1).\nSo f(count=2)", chat.response_template(), TOOLS) == []


@pytest.mark.parametrize(
    ("rendered_call", "turn"),
    [
        (
            "to=functions.",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":[true]}',
        ),
        ("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": [true]}, "id": "abcdefghi"}]'),
        ("[TOOL_CALLS][ARGS]", 'Well.[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": [true]}'),
        ("<function_calls>f(", "Well. <function_calls>f(a = (True,))</function_calls>\ng(b=1)"),
    ],
    ids=["gpt-oss", "older-mistral", "mistral-with-ids", "olmo"],
)
def test_calls_as_models_write_them_unlike_their_templates(rendered_call, turn):
    assert tool_calls.parse(turn, tool_calls.format_of(rendered_call).template, []) == [ToolCall("f", {"a": [True]})]


def test_a_recipient_that_gpt_oss_only_thinks_of_is_not_called():
    thought = "<|channel|>analysis<|message|>Send it to=functions.g maybe.<|end|><|start|>assistant<|channel|>"
    template = tool_calls.format_of("to=functions.").template
    assert tool_calls.parse(f"{thought}final<|message|>No.", template, []) == []
    assert tool_calls.parse(f"{thought}commentary to=functions.f<|message|>{{}}", template, []) == [ToolCall("f", {})]


@pytest.mark.parametrize("name", ["gemma3", "mistral_v3", "olmo3_think", "deepseek_r1_distill"])
def test_a_template_that_writes_no_calls_gets_the_plain_format(name, family):
    chat = Chat(family(name))
    assert chat.response_template() is tool_calls.TAGGED_JSON
    assert '<tool_call>\n{"name"' in chat.decode(chat.prompt_tokens(user("?"), TOOLS), special=True)
    result = {"role": "tool", "name": "f", "content": "R0"}
    assert "R0" in chat.decode(chat.observation_tokens([result], chat.turn_end))


def test_a_call_in_reasoning_is_no_call_and_a_missing_tag_loses_no_argument(family):
    chat = Chat(family("qwen3_5_think"))
    call = "<tool_call>\n<function=f>\n<parameter=text>\na\n<parameter=count>\n2\n</function>\n</tool_call>"

    def calls(turn):
        return tool_calls.parse(chat.after_reasoning(chat.encode(turn), "<think>\n"), chat.response_template(), TOOLS)

    assert calls(call) == []
    assert [each.arguments for each in calls(f"{call}</think>{call}")] == [{"text": "a", "count": 2}]
