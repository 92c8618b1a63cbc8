"""Images that tools and environments return: where they stand in an episode's tree, and what the engine is shown."""

import io
import logging

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from rljob.core.episode import IMAGE_DIGESTS, LOSS_MASK, Prompt, SamplingParams
from rljob.core.pictures import placed_in
from rljob.driver.supervised import Demonstrations
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.checks import check_trainable
from rljob.producer.parts import as_parts
from rljob.producer.session import GroupContext, Session
from rljob.stats.summary import Stats
from support.scripted_engine import ScriptedEngine, producing, tool_call
from support.tiny import make_spec
from support.tiny_vision import noise, write_image_model

CODE = '''
from PIL import Image

def paint(width: int) -> list:
    """Paints a red strip."""
    return ["It is <image> wide:", Image.new("RGB", (width, 8), "red")]

class Screen:
    def reset(self, row):
        return [Image.new("RGB", (16, 16), "blue"), "Which colour?"]

    def step(self, text):
        return [{"role": "user", "content": ["And now?", Image.new("RGB", (16, 16), "green")]}]
'''
SERVER = '''
import io
import PIL.Image
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("painter")

@server.tool(structured_output=False)
def paint(width: int) -> list:
    """Paints a red strip."""
    PIL.Image.new("RGB", (width, 8), "red").save(file := io.BytesIO(), "PNG")
    return ["It is <image> wide:", Image(data=file.getvalue(), format="png")]

server.run()
'''
FUNCTION = {"function": "painting:paint"}
MCP = {"mcp": {"command": ["python", "painter.py"]}}


class Watching(ScriptedEngine):
    async def generate(self, request):
        self.last = request
        return await super().generate(request)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_image_model(tmp_path_factory.mktemp(family), family) for family in ("qwen3_vl", "gemma3")}


def job(folder, images=(), **agent):
    spec = make_spec(
        folder,
        data={"train": [{"rows": [{"prompt": "Look.", "images": list(images)}]}], "imagesField": "images"},
        rewards=[{"type": "regex", "args": {"pattern": "a"}}],
        code={"files": {"painting.py": CODE, "painter.py": SERVER}},
        agent={"maxTurns": 3} | agent,
        rollout={"maxNewTokens": 200},
    )
    return check_trainable(spec)


def sizes(pictures):
    return [Image.open(io.BytesIO(picture.file)).size for picture in pictures]


@pytest.mark.parametrize(
    ("family", "tool"),
    [("qwen3_vl", FUNCTION), ("gemma3", FUNCTION), pytest.param("qwen3_vl", MCP, marks=pytest.mark.slow)],
    ids=["qwen3_vl", "gemma3", "mcp"],
)
async def test_a_tools_images_follow_its_call(folders, family, tool):
    spec = job(folders[family], [noise(0)], tools=[tool])
    calls = tool_call("paint", width=16) + "\n" + tool_call("paint", width=40)
    engine = Watching(spec, [calls, tool_call("paint", width=16), "Red."])
    async with producing(spec, engine) as generate:
        group = await generate(samples=2)
    assert sorted(sizes(group.images.values())) == [(16, 8), (24, 24), (40, 8)]  # each once
    assert sizes(engine.last.images) == [(24, 24), (16, 8), (40, 8), (16, 8)]
    for episode in group.episodes:
        assert sizes(each.picture for each in placed_in(episode.tokens, group.images)) == [(16, 8), (40, 8), (16, 8)]
        assert episode.tokens[episode.column(LOSS_MASK)].min() >= 0
    result = group.episodes[0].messages[2]
    assert result["content"].replace("\n", "") == "It is [image] wide:<image>" and len(result[IMAGE_DIGESTS]) == 1


async def test_the_last_request_is_what_the_models_own_processor_makes_of_the_conversation(folders):
    spec = job(folders["qwen3_vl"], [noise(0)], tools=[FUNCTION])
    engine = Watching(spec, [tool_call("paint", width=40), "Red."])
    async with producing(spec, engine) as generate:
        await generate()
    width = {"width": {"type": "integer"}}
    parameters = {"properties": width, "required": ["width"], "type": "object"}
    function = {"name": "paint", "description": "Paints a red strip.", "parameters": parameters}
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": tool_call("paint", width=40)},
        {"role": "tool", "content": [{"type": "text", "text": "It is [image] wide:"}, {"type": "image"}]},
    ]
    processor = AutoProcessor.from_pretrained(folders["qwen3_vl"])
    tools = [{"type": "function", "function": function}]
    text = processor.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    pictures = [Image.new("RGB", size) for size in [(24, 24), (40, 8)]]
    assert engine.last.tokens == processor(text=[text], images=[pictures])["input_ids"][0]


async def test_the_model_hears_of_an_image_that_it_cannot_be_shown(folders):
    spec = job(folders["qwen3_vl"], tools=[FUNCTION])
    async with producing(spec, ScriptedEngine(spec, [tool_call("paint", width=2000), "Oh."])) as generate:
        group = await generate()
    assert not group.images
    assert group.episodes[0].messages[2]["content"].startswith("Error: the image processor failed: absolute aspect")


async def test_a_text_model_reads_that_there_was_an_image_and_the_user_is_told(tiny_model, caplog):
    spec = job(tiny_model, tools=[FUNCTION])
    async with producing(spec, ScriptedEngine(spec, [tool_call("paint", width=16), "Oh."])) as generate:
        with caplog.at_level(logging.WARNING):
            group = await generate(samples=2)
    assert group.episodes[0].messages[2]["content"] == "It is <image> wide:[image]"
    assert caplog.text.count("returned an image") == 1


async def test_an_environment_shows_images_beside_the_rows(folders, tiny_model):
    spec = job(folders["gemma3"], [noise(0)], environment={"class": "painting:Screen"})
    engine = Watching(spec, ["Blue."])
    async with producing(spec, engine) as generate:
        group = await generate(samples=2)
    colours = [Image.open(io.BytesIO(picture.file)).getpixel((0, 0)) for picture in engine.last.images]
    assert colours[1:] == [(0, 0, 255), (0, 128, 0), (0, 128, 0)] and engine.last.images[0].file == noise(0)
    assert len(placed_in(group.prompt_tokens, group.images)) == 2
    spec = job(tiny_model, environment={"class": "painting:Screen"})
    async with producing(spec, ScriptedEngine(spec, ["?"])) as generate:
        with pytest.raises(GroupFailed, match="read as a text model"):
            await generate()


async def test_histories_that_differ_only_in_an_image_are_two_branches(folders):
    spec = job(folders["qwen3_vl"])
    context = GroupContext(ScriptedEngine(spec, ["Yes."]), Chat(spec.model), SamplingParams(8, 1.0), 0, 999)
    session = Session(context, 0, Stats())
    for seed in (0, 1, 0):
        await session.sample([{"role": "user"} | context.album.content(["Is", noise(seed), "red?"])], [])
    nodes = session.nodes(len(session.opening()))
    assert min(session.opening()) >= 0
    assert [np.unique(node.tokens[node.tokens < 0]).tolist() for node in nodes if node.tokens.min() < 0] == [[-1], [-2]]


def test_sft_shows_images_in_any_of_the_users_turns(folders):
    demonstrations = Demonstrations(Chat(job(folders["qwen3_vl"]).model), {}, 999)
    turns = [("user", "<image>?"), ("assistant", "One."), ("user", "And <image>?"), ("assistant", "Two.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    group = demonstrations.group(Prompt("train", 0, messages, None, {}, images=(noise(0), noise(1))), 0)
    assert [each.picture.file for each in placed_in(group.prompt_tokens, group.images)] == [noise(0)]
    assert [each.picture.file for each in placed_in(group.episodes[0].tokens, group.images)] == [noise(1)]
    messages[2:] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<image>"}]
    with pytest.raises(UserError, match="an assistant's turn has an image"):
        demonstrations.group(Prompt("train", 0, messages, None, {}, images=(noise(0), noise(1))), 0)


def test_results_as_parts():
    file = noise(0)
    assert as_parts({"a": b"text", "b": [1]}) == ['{"a": "b\'text\'", "b": [1]}']
    assert as_parts(["a", "b"]) == ['["a", "b"]']
    assert as_parts(file) == [file]
    assert as_parts(("a", file, {"b": 1})) == ["a", file, '{"b": 1}']
    assert as_parts([{"type": "image", "image": file}, {"type": "text", "text": "a"}]) == [file, "a"]
    assert as_parts({"plot": file, "points": 3}) == ['{"plot": ', file, ', "points": 3}']
    with pytest.raises(UserError, match="17 images"):
        as_parts([file] * 17)
