"""Families whose images have positions, features or attention of their own, from the engine to the trainer and back."""

import io
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from rljob.core.episode import SamplingParams
from rljob.errors import UserError
from rljob.models.chat import Chat
from rljob.models.checks import check_trainable
from rljob.models.images import Album
from rljob.producer.engines import check_engine_runs, start_engine
from rljob.producer.engines.base import Request
from rljob.producer.engines.transformers.decoder import BatchedDecoder, PlainDecoder
from rljob_api.model import Model
from support.oracle import with_pixels
from support.ranks import Pods, export, merged, publish, train, with_model
from support.scripted_engine import producing
from support.tiny import make_spec, write_family
from support.tiny_vision import TEMPLATES, noise
from support.user_modules import own_modules  # noqa: F401

ROWS = [
    {"prompt": "Which?", "images": [noise(0, 30, 14)]},
    {"prompt": "Which?", "images": [noise(1, 14, 30)]},  # the same tokens, in another grid
    {"prompt": "Is\n<image><image> like <image>?", "images": [noise(2, 40, 12), noise(0, 30, 14), noise(2, 40, 12)]},
    {"prompt": "None.", "images": []},
]
DEEP = {"num_hidden_layers": 3}  # so that both deepstack features enter a layer
WIDE = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}  # as vLLM's kernel for a CPU needs
SIZES = {"qwen3_vl": DEEP, "qwen3_vl_moe": DEEP, "qwen3_5": WIDE}
SIZES["qwen3_5_moe"] = WIDE | {"num_experts_per_tok": 4}  # all, so that rounding to bfloat16 cannot flip the routing
GAME = """
from PIL import Image

class Again:
    def step(self, text):
        return ["And", Image.effect_noise((10, 26), 60), "this?"]
"""


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def write(family):
        if family not in folders:
            folders[family] = write_family(tmp_path_factory.mktemp(family), family, **SIZES.get(family, {}))
            if family == "qwen3_vl_moe":
                transpose_experts(f"{folders[family]}/model.safetensors")
        return folders[family]

    return write


def transpose_experts(path):
    """As in Qwen3-VL's own checkpoints. vLLM takes no other layout."""
    tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in load_file(path).items()}
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})


def job(folder, engine="transformers", dtype="float32"):
    spec = make_spec(
        folder,
        data={"train": [{"rows": ROWS}], "imagesField": "images"},
        rewards=[{"type": "regex", "args": {"pattern": "a"}}],
        code={"files": {"games.py": GAME}},
        agent={"environment": {"class": "games:Again"}, "maxTurns": 2},
        rollout={"engine": engine, "maxNewTokens": 16, "stop": list("abcdefghijklmnop")},
        training={"learningRate": 3e-3},
        visionEncoder={"train": True},
    )
    return check_trainable(with_model(spec, dtype=dtype))


class Question:
    """One request about images that outlive updates, as those of a long episode do."""

    def __init__(self, spec):
        chat = Chat(spec.model)
        self._album = Album(chat.images)
        messages = [{"role": "user"} | self._album.content(["Is", noise(3, 12, 40), noise(4, 30, 14), "red?"])]
        self._tokens = chat.prompt_tokens(messages, None, self._album.tokens_in(messages))

    async def gap(self, engine, folder):
        """How far the engine's answer is from the model in the folder."""
        tokens, images = self._album.for_engine(self._tokens)
        answer = await engine.generate(Request(tokens, SamplingParams(6, 1.0), 0, images))
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        processor = AutoProcessor.from_pretrained(folder)
        row, pixels = with_pixels(self._tokens + answer.tokens[:-1], self._album.pictures, processor, model.config)
        logprobs = model(row[None], **pixels).logits[0, len(tokens) - 1 :].log_softmax(-1)
        return abs(logprobs[range(len(logprobs)), answer.tokens].numpy() - answer.logprobs).max()


def cases():
    marks = {"transformers-qwen3_vl": (), "transformers-gemma3": pytest.mark.slow}
    on_vllm = [f"vllm-{family}" for family in TEMPLATES if family != "gemma3"]
    for name in [*(f"transformers-{family}" for family in TEMPLATES), *on_vllm]:
        yield pytest.param(*name.split("-"), "cpu", marks=marks.get(name, pytest.mark.nightly), id=name)
    for family in ("qwen3_vl", "gemma3"):
        yield pytest.param("vllm", family, "cuda", marks=pytest.mark.gpu, id=f"vllm-{family}-cuda")


@pytest.mark.parametrize(("name", "family", "device"), list(cases()))
async def test_engine_and_trainer_agree_after_the_tower_has_learnt(folder_of, tmp_path, missing, name, family, device):
    if not find_spec(name):
        missing("vLLM", "run `make install`")
    folder = folder_of(family)
    is_rounded = name == "vllm" and family.startswith("qwen3_5")  # its CPU build has delta nets only in bfloat16
    dtype, bound = ("bfloat16", 0.2) if is_rounded else ("float32", 1e-3)
    spec = job(folder, name, dtype)
    question = Question(spec)
    engine = await start_engine(spec, torch.device(device))
    try:
        assert name == "vllm" or isinstance(engine._batch._decoder, BatchedDecoder)
        with Pods(spec) as ranks:
            async with producing(spec, engine) as generate:
                for version in (0, 1):
                    ((sent, _),) = ranks.all(publish, version)
                    await engine.update(version, sent.handles)
                    ranks.all(export, tmp_path)
                    assert await question.gap(engine, tmp_path) < bound
                    groups = [await generate(row, samples=2) for row in range(len(ROWS))]
                    assert any(each.tokens.min() < 0 for group in groups for each in group.episodes)  # a later image
                    for group in groups:
                        group.episodes[0].reward = 2.0
                    assert merged(ranks.all(train, groups, version + 1))["logprob_gap/max"] < bound
        assert await question.gap(engine, folder) > max(0.01, bound)
    finally:
        await engine.close()


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
async def test_one_sequence_at_a_time_sees_images_too(folder_of, monkeypatch, family):
    monkeypatch.setattr("rljob.producer.engines.transformers.engine.make_decoder", lambda model, _: PlainDecoder(model))
    spec = job(folder_of(family))
    engine = await start_engine(spec, torch.device("cpu"))
    try:
        assert await Question(spec).gap(engine, folder_of(family)) < 1e-3
    finally:
        await engine.close()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_a_prompt_has_the_tokens_that_the_models_own_processor_gives_it(folder_of, family):
    chat = Chat(Model(name=folder_of(family), images=True))
    processor = AutoProcessor.from_pretrained(folder_of(family))
    random = np.random.default_rng(0)
    for _ in range(10):
        images = [noise(seed, *random.integers(1, 60, 2).tolist()) for seed in range(2)]
        order = random.permutation(3)
        parts = [[*images, "Is it?"][index] for index in order[: random.integers(2, 4)]]
        album = Album(chat.images)
        messages = [{"role": "user"} | album.content(parts)]
        tokens, shown = album.for_engine(chat.prompt_tokens(messages, None, album.tokens_in(messages)))
        pictures = [Image.open(io.BytesIO(picture.file)) for picture in shown]
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        assert tokens == processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0]
        (counted,) = chat.count_tokens([messages])
        assert counted + sum(chat.images.length(each.size) - 1 for each in pictures) == len(tokens)


def test_what_would_show_gemma_other_images_than_it_trains_on_is_refused(folder_of, missing):
    spec = job(folder_of("gemma3"), "vllm")
    with pytest.raises(UserError, match="do_pan_and_scan is set"):
        Chat(with_model(spec, imageProcessorArgs={"do_pan_and_scan": True}).model)
    if not find_spec("vllm"):
        missing("vLLM", "run `make install`")
    with pytest.raises(UserError, match="causal within an image"):
        check_engine_runs(spec)
