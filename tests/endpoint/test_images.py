"""Images in an outside agent's requests."""

import base64

import pytest

from rljob.models.chat import Chat
from rljob_api.model import Model
from support.served import serving
from support.tiny_vision import noise, write_image_model

LOOK = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


def encoded(file):
    return base64.b64encode(file).decode()


def as_url(file):
    return f"data:image/png;base64,{encoded(file)}"


def question(image):
    return {"role": "user", "content": [{"type": "text", "text": "Is <image> in"}, image]}


@pytest.mark.slow
async def test_each_api_shows_images_and_another_image_is_a_branch(endpoint, tmp_path):
    first, second = noise(0), noise(1)
    chat = Chat(Model(name=write_image_model(tmp_path)))
    async with serving(endpoint, chat, LOOK, "ab", "1", "2", "3") as served:
        source = {"type": "base64", "media_type": "image/png"}
        messages = [question({"type": "image", "source": source | {"data": encoded(first)}})]
        request = {"model": "any", "messages": messages, "tools": [{"name": "look", "input_schema": {}}]}
        [use] = (await served.anthropic.messages.create(**request, max_tokens=99)).content
        shown = [{"type": "image", "source": source | {"data": encoded(second)}}]
        messages.append({"role": "assistant", "content": [use]})
        messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": shown}]})
        await served.anthropic.messages.create(**request, max_tokens=99)

        asked = question({"type": "image_url", "image_url": {"url": as_url(first)}})
        await served.openai.chat.completions.create(model="any", messages=[asked])
        later = [{"role": "assistant", "content": "1"}, {"role": "user", "content": "Sure?"}]
        for file in (first, second):
            asked = question({"type": "input_image", "image_url": as_url(file)})
            await served.openai.responses.create(model="any", input=[asked, *later])

        for url in ("data:image/png;base64,AAAA", "data:image/png;base64,A", "data:,", str(tmp_path / "config.json")):
            status, _ = await served.post("responses", {"input": [question({"type": "input_image", "image_url": url})]})
            assert status == 400
    files = [[picture.file for picture in request.images] for request, _ in served.engine.calls]
    assert files == [[first], [first, second], [first], [first], [second]]
    assert [len(branch) for branch in served.episode.branches] == [4, 4, 4]


async def test_a_text_model_refuses_an_image(serve):
    async with serve() as served:
        asked = question({"type": "input_image", "image_url": as_url(noise(0))})
        status, body = await served.post("responses", {"input": [asked]})
    assert status == 400 and "read as a text model" in body["error"]["message"]
