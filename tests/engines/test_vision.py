"""Images from a row to the sampled tokens, against a plain forward pass of the model."""

import asyncio
import io
import pickle
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK, SamplingParams, StopReason
from rljob.core.pictures import Picture
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.producer.engines import start_engine
from rljob.producer.engines.base import Request
from rljob.producer.engines.transformers.decoder import BatchedDecoder
from rljob.weights.receiver import make_receiver
from rljob.weights.sender import WeightSender
from rljob_api.manifest import load_job
from support.oracle import with_pixels
from support.scripted_engine import ScriptedEngine, checked_data, producing
from support.tiny import make_spec, write_vision_model
from support.tiny_vision import noise
from support.user_modules import own_modules  # noqa: F401
from support.weight_versions import put_copy, whole_shards

pytestmark = pytest.mark.asyncio(loop_scope="module")

GAME = """
class Again:
    def step(self, text):
        return [{"role": "user", "content": "An <image>?"}]

class Dice:
    def reset(self, row):
        import os
        return os.urandom(8).hex() + "<image>"
    def step(self, text): ...
"""


ROWS = [
    {"prompt": "Which?", "images": [noise(0)]},
    {"prompt": "Which?", "images": [noise(1)]},  # the same tokens
    {"prompt": "Is <image> like <image>?", "images": [noise(2, 40, 12), noise(0)]},
    {"prompt": "None.", "images": []},
]


def job(folder, rows=ROWS, game=None, engine="transformers", **model):
    spec = make_spec(
        folder,
        data={"train": [{"rows": rows}], "imagesField": "images"},
        rewards=[{"type": "regex", "args": {"pattern": "a"}}],
        code={"files": {"games.py": GAME}},
        agent={"environment": {"class": f"games:{game}"}, "maxTurns": 3} if game else {},
        rollout={"engine": engine} | ({"maxNewTokens": 48, "stop": list("abcdefgh")} if game else {}),
    )
    return spec.model_copy(update={"model": spec.model.model_copy(update=model)})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_vision_model(tmp_path_factory.mktemp(family), family) for family in ("idefics3", "llava")}


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[
        "transformers idefics3 cpu",
        "transformers llava cpu",
        "vllm idefics3 cpu",
        pytest.param("transformers idefics3 cuda", marks=pytest.mark.gpu),
    ],
)
async def started(request, folders, missing):
    name, family, device = request.param.split()
    if not find_spec(name):
        missing("vLLM", "run `make install`")
    engine = await start_engine(job(folders[family], engine=name, dtype="float32"), torch.device(device))
    yield engine, folders[family]
    await engine.close()


def plain_inputs(folder, row):
    """What the model's own processor makes of the row."""
    processor = AutoProcessor.from_pretrained(folder)
    text = row["prompt"] if "<image>" in row["prompt"] else "<image>" * len(row["images"]) + row["prompt"]
    text = processor.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    images = [[Image.open(io.BytesIO(file)) for file in row["images"]]] if row["images"] else None
    return dict(processor(text=[text], images=images, return_tensors="pt"))


def largest_gap(folder, row, group):
    model, inputs = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False), plain_inputs(folder, row)
    prompt, _ = with_pixels(group.prompt_tokens, group.images, AutoProcessor.from_pretrained(folder), model.config)
    assert prompt.tolist() == inputs["input_ids"][0].tolist()
    gaps = []
    for episode in group.episodes:
        ids = torch.tensor([[*prompt.tolist(), *episode.tokens[:-1].tolist()]])
        logits = model(**inputs | {"input_ids": ids, "attention_mask": None}).logits[0, -len(episode.tokens) :]
        logprobs = logits.log_softmax(-1)[range(len(logits)), episode.tokens.tolist()].numpy()
        gaps.append(abs(logprobs - episode.column(ENGINE_LOGPROBS))[episode.column(LOSS_MASK)].max())
    return max(gaps)


async def test_groups_see_their_own_images_and_carry_them_once(started):
    engine, folder = started
    async with producing(job(folder), engine) as generate:
        groups = await asyncio.gather(*(generate(row, samples=3) for row in range(len(ROWS))))
    for row, group in zip(ROWS, groups, strict=True):
        assert largest_gap(folder, row, group) < 1e-3
        assert [each.file for each in group.images.values()] == row["images"] and not group.prompt.images
        assert pickle.dumps(group).count(b"IHDR") == len(row["images"])
    assert largest_gap(folder, ROWS[1], groups[0]) > 0.01  # so the image does matter


async def test_an_image_is_encoded_once_for_all_turns_and_samples(started, monkeypatch):
    engine, folder = started
    calls = []
    owner, name = (
        (engine.llm.renderer, "process_for_engine_async")
        if hasattr(engine, "llm")
        else (engine.model, "get_image_features")
    )
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    async with producing(job(folder, game="Again"), engine) as generate:
        group = await generate(2, samples=4)
    assert len(calls) == len(ROWS[2]["images"])
    assert max(len(episode.messages) for episode in group.episodes) == 6
    assert largest_gap(folder, ROWS[2], group) < 1e-3
    assert hasattr(engine, "llm") or isinstance(engine._batch._decoder, BatchedDecoder)


async def test_a_sampled_placeholder_ends_the_episode(started):
    engine, folder = started
    spec = job(folder, game="Again")
    async with producing(spec, engine) as generate:
        group = await generate(samples=16)
    placeholder = Chat(spec.model).images.placeholder_id
    ended = [episode for episode in group.episodes if placeholder in episode.tokens]
    assert ended
    for episode in ended:
        assert episode.stop_reason == StopReason.IMAGE_TOKEN and placeholder not in episode.tokens[:-1]
    assert largest_gap(folder, ROWS[0], group) < 1e-3


async def test_a_bad_image_fails_only_its_group(started):
    engine, folder = started
    with pytest.raises(GroupFailed, match="has 0 image placeholders"):
        await engine.generate(Request([1, 2], SamplingParams(2, 1.0), 0, images=(Picture(noise(0), 4),)))
    async with producing(job(folder, [{"prompt": "?", "images": [noise(0)[:200]]}, ROWS[0]]), engine) as generate:
        with pytest.raises(GroupFailed, match="truncated"):
            await generate(0, samples=2)
        assert (await generate(1)).episodes


async def test_new_weights_see_images_too(started, tmp_path):
    """Changes the engine, so it is the last to use it."""
    engine, folder = started
    model = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
    for parameter in model.get_decoder().parameters():
        parameter *= 1.5
    model.save_pretrained(shutil.copytree(folder, tmp_path / "next"))
    weights = load_file(tmp_path / "next/model.safetensors")
    await engine.update(1, WeightSender(put_copy).capture(1, whole_shards(weights)).result().handles)
    async with producing(job(folder), engine) as generate:
        group = await generate()
    assert largest_gap(tmp_path / "next", ROWS[0], group) < 1e-3 < largest_gap(folder, ROWS[0], group)


async def test_an_update_is_expected_under_the_checkpoints_own_prefixes(folders, tmp_path):
    """LLaVA 1.5's files have a prefix that transformers drops as it loads them, and does not write for a new model."""
    folder = shutil.copytree(folders["llava"], tmp_path / "older")
    weights = load_file(Path(folders["llava"], "model.safetensors"))
    older = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
    save_file(older, folder / "model.safetensors")
    receiver = make_receiver(job(str(folder)).model, torch.device("cpu"))
    chunks = WeightSender(put_copy).capture(1, whole_shards(older)).result().handles
    assert {piece.name for piece in receiver.receive(1, chunks)} == older.keys() != weights.keys()


async def test_episodes_may_differ_before_their_images(folders):
    spec = job(folders["llava"], game="Dice")
    async with producing(spec, ScriptedEngine(spec, ["a"])) as generate:
        group = await generate(samples=2)
    assert len(group.images) == 1 and group.prompt_tokens.min() >= 0
    assert [np.count_nonzero(episode.tokens == -1) for episode in group.episodes] == [4, 4]


@pytest.mark.parametrize("family", ["idefics3", "llava"])
async def test_the_preflight_counts_the_tokens_that_the_processor_makes(folders, family):
    images = Chat(job(folders[family]).model).images
    for size in [(1, 1), (24, 24), (40, 12), (9, 300)]:
        assert images.length(size) == len(images.tokens(size))


async def test_the_processor_can_be_overridden(folders):
    def length(**settings):
        return len(Chat(job(folders["idefics3"], image_processor_args=settings).model).images.tokens((24, 24)))

    assert length(size={"longest_edge": 16}) == length(do_image_splitting=False) == 7 < length()
    for settings in ({"sise": 1}, {"size": "big"}):
        with pytest.raises(UserError, match=r"^model\.imageProcessorArgs"):
            length(**settings)


async def test_the_example_draws_and_scores_its_pictures(folders):
    example = Path(__file__).parents[2] / "examples/vision"
    overrides = [f"model.name={folders['idefics3']}", "model.imageProcessorArgs.size.longest_edge=16"]
    spec = load_job(example / "job.yaml", overrides).spec
    answer = checked_data(spec, example).train.sources[0][0].answer
    async with producing(spec, ScriptedEngine(spec, [f"I see {answer}."]), example) as generate:
        group = await generate()
    assert (group.episodes[0].reward, len(group.images)) == (1, 1)
