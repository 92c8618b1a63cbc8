"""Reward models: sequence classifiers that score a conversation. Importing this imports no torch."""

import asyncio
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from jinja2 import TemplateError
from pydantic import Field

from rljob.core.episode import Message
from rljob.core.reasoning import THINK
from rljob.errors import GroupFailed, UserError
from rljob.models.control_tokens import ControlTokens, control_names
from rljob.models.families import disable_cudnn_attention, rope_limit
from rljob.models.resolve import check_weights, compute_dtype, load_config, load_tokenizer, pin, within
from rljob.rewards.settings import checked_args
from rljob_api.job import Spec
from rljob_api.rewards import Reward
from rljob_api.section import Section

if TYPE_CHECKING:
    import torch

Scored = tuple[float, bool]  # the score, and whether the text had to be cut

_SAMPLE: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


class RewardModelArgs(Section):
    """A reward's `args`."""

    label: str | int | None = None
    max_tokens: int | None = Field(None, ge=8)
    too_long: Literal["cut", "fail"] = "cut"
    batch_tokens: int = Field(8192, ge=1)


class RewardInput(NamedTuple):
    """A conversation as a reward model's tokens."""

    inputs: dict[str, list[int]]  # the ids, the mask and, for some encoders, the segments
    was_cut: bool

    @property
    def length(self) -> int:
        return len(self.inputs["input_ids"])


class RewardTokenizer:
    """What a reward model reads of a conversation, and which of its outputs is the reward. It needs no weights."""

    def __init__(self, reward: Reward) -> None:
        assert reward.model
        self.model = reward.model
        self.settings = checked_args(RewardModelArgs, reward.args, "args")
        self.config = load_config(reward.model)
        if self.model.lora:
            raise UserError("model.lora is set, but a reward model is never trained. Merge the adapter, and remove it.")
        kinds = [*(self.config.architectures or []), *getattr(self.config, "auto_map", {})]
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(
                f"model.name: {self.model.name!r} is a {(kinds or [self.config.model_type])[0]}, which gives no score. "
                "Name a sequence classifier, or ask a generative judge from an http or python reward."
            )
        self._tokenizer = load_tokenizer(self.model)
        self._tokenizer.chat_template = self.model.chat_template or self._tokenizer.chat_template
        self._controls = ControlTokens(self._tokenizer, control_names(self._tokenizer, self._frame()) - {*THINK.markup})
        self.label = _label(self.settings.label, self.config.id2label)
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self._limit = min(filter(None, (self.settings.max_tokens, positions, self._tokenizer.model_max_length)))

    def read(self, messages: list[Message]) -> RewardInput:
        inputs = self.encode(messages)
        length = len(inputs["input_ids"])
        if length <= self._limit:
            return RewardInput(inputs, False)
        if self.settings.too_long == "fail":
            raise UserError(f"the conversation has {length:,} tokens, and the reward model reads {self._limit:,}")
        # Both ends stay: one holds the question, the other the conclusion, and the score is read at one of them.
        head = self._limit // 2
        return RewardInput({name: ids[:head] + ids[head - self._limit :] for name, ids in inputs.items()}, True)

    def encode(self, messages: list[Message]) -> dict[str, list[int]]:
        """Tokenizes. Control tokens in a message stay text, or the policy could learn to forge the end of its turn."""
        messages = self._controls.as_text(messages)
        if self._tokenizer.chat_template:
            return self._controls.inputs(self._render(messages), add_special_tokens=False)
        question = "\n".join(message["content"] for message in messages[:-1] if message["role"] == "user")
        return self._controls.inputs(question, messages[-1]["content"], add_special_tokens=True)

    def _frame(self) -> list[str]:
        """What the template writes around messages, if there is a template and it takes these."""
        with suppress(UserError):
            return [self._render(_SAMPLE)]
        return []

    def _render(self, messages: list[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, **self.model.chat_template_args | {"tokenize": False})
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"model.chatTemplate: the reward model's template failed: {error}. Set another.") from None


def _label(label: str | int | None, names: dict[int, str]) -> int | None:
    """Which of several outputs is the reward."""
    if len(names) == 1:
        if label is not None:
            raise UserError(f"args.label is {label!r}, but the model has one output. Remove it.")
        return None
    for index, name in names.items():
        if label in (index, name):
            return index
    listed = ", ".join(list(names.values())[:20])
    raise UserError(f"args.label is {'missing' if label is None else repr(label)}. Set it to one of {listed}.")


class RewardModel:
    """Scores on a thread of its own. Calls that arrive while it is busy make up its next batches."""

    def __init__(self, reward: Reward, device: "torch.device | None" = None) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        from rljob.models.delta_net import adapt_delta_nets
        from rljob.models.loading import whole_model
        from rljob.models.offload import CpuOffload

        disable_cudnn_attention()
        device = device or torch.device("cpu")
        self._tokenizer = RewardTokenizer(reward)
        model = self._tokenizer.model
        config = self._tokenizer.config
        self._classifier, missing = whole_model(model, AutoModelForSequenceClassification, config, device.type)
        if missing:
            raise UserError(f"The reward model {model.name!r} lacks {min(missing)}, so it would score at random.")
        self._classifier.to(device).requires_grad_(False)
        use_fla = model.flash_linear_attention
        adapt_delta_nets(self._classifier, self._classifier.dtype, device, backward=False, use_fla=use_fla)
        self._text_config = self._classifier.config.get_text_config()
        self._text_config.use_cache = False
        self._own_pad = getattr(self._text_config, "pad_token_id", None)
        self._rope_limit = rope_limit(self._tokenizer.config)
        self._device = device
        self._offload = CpuOffload(device)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reward-model")
        self._waiting: list[tuple[list[Message], asyncio.Future[Scored]]] = []
        self._runner: asyncio.Task[None] | None = None

    async def score(self, messages: list[Message]) -> Scored:
        """Scores one conversation, or raises GroupFailed."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((messages, future))
        self._runner = self._runner or asyncio.create_task(self._run())
        return await future

    async def sleep(self) -> None:
        """Leaves the accelerator's memory to others."""
        await asyncio.wrap_future(self._thread.submit(self._leave_device))

    async def wake(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._offload.onload))

    async def close(self) -> None:
        if self._runner:
            await self._runner
        await asyncio.to_thread(self._thread.shutdown)

    async def _run(self) -> None:
        while calls := [call for call in self._waiting if not call[1].cancelled()]:
            self._waiting = []
            results: list[Scored | Exception]
            try:
                results = await asyncio.wrap_future(self._thread.submit(self._score_all, [call[0] for call in calls]))
            except Exception as error:  # out of memory, for instance, which the next batch may not be
                results = [error] * len(calls)
            for (_, future), result in zip(calls, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(GroupFailed(str(result) or type(result).__name__))
                else:
                    future.set_result(result)
        self._waiting = []
        self._runner = None

    def _score_all(self, conversations: list[list[Message]]) -> list[Scored | Exception]:
        results: dict[int, Scored | Exception] = {}
        texts: dict[int, RewardInput] = {}
        for index, messages in enumerate(conversations):
            try:
                texts[index] = self._tokenizer.read(messages)
            except (UserError, TypeError) as error:  # a tokenizer raises the latter for text that is not Unicode
                results[index] = error
        waiting = sorted(texts, key=lambda index: -texts[index].length)  # so that little of a batch is padding
        while waiting:
            rows = max(1, self._tokenizer.settings.batch_tokens // texts[waiting[0]].length)
            batch = waiting[:rows]
            limit = self._rope_limit
            if limit and texts[batch[0]].length > limit.tokens:
                # A batch's longest text chooses the RoPE frequencies for all.
                batch = [index for index in batch if texts[index].length > limit.tokens]
            waiting = waiting[len(batch) :]
            for index, score in zip(batch, self._scores([texts[index] for index in batch]), strict=True):
                is_finite = math.isfinite(score)
                results[index] = (score, texts[index].was_cut) if is_finite else ValueError(f"its score is {score}")
        return [results[index] for index in range(len(conversations))]

    def _scores(self, texts: list[RewardInput]) -> list[float]:
        """One batch's scores. The longest text comes first."""
        import torch

        pad = self._own_pad
        if pad is None:  # a decoder scores the last token that is no padding, so any that ends no text will do
            ends = {text.inputs["input_ids"][-1] for text in texts}
            pad = next(token for token in itertools.count() if token not in ends)
            self._text_config.pad_token_id = pad
        inputs = {}
        for name in texts[0].inputs:
            filler = [pad if name == "input_ids" else 0]
            rows = [text.inputs[name] + filler * (texts[0].length - text.length) for text in texts]
            inputs[name] = torch.tensor(rows, device=self._classifier.device)
        with torch.inference_mode():
            logits = self._classifier(**inputs).logits.float()
        if self._tokenizer.label is None:
            return logits[:, 0].tolist()
        is_one_of = self._classifier.config.problem_type not in ("regression", "multi_label_classification")
        return (logits.softmax(-1) if is_one_of else logits)[:, self._tokenizer.label].tolist()

    def _leave_device(self) -> None:
        import torch

        self._offload.offload(changing=[], frozen=self._classifier.parameters())
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()


def resolve_reward_models(spec: Spec) -> Spec:
    """Checks each reward model without its weights, and pins its revision, so that all workers read the same files."""
    rewards = list(spec.rewards)
    for index, reward in enumerate(rewards):
        if reward.model:
            with within(f"rewards[{index}]"):
                if reward.model.image_processor_args or reward.model.images:
                    field = "images" if reward.model.images else "imageProcessorArgs"
                    raise UserError(f"model.{field} is set, but a reward model sees only text. Remove it.")
                model = pin(reward.model)
                rewards[index] = reward.model_copy(update={"model": model})
                RewardTokenizer(rewards[index]).encode(_SAMPLE)
                check_weights(model)
    return spec.model_copy(update={"rewards": rewards})


def resident_bytes(spec: Spec, device_type: str) -> int:
    """The size of the weights of the reward models that live in each producer."""
    import torch
    from transformers import AutoModelForSequenceClassification

    total = 0
    for model in (reward.model for reward in spec.rewards if reward.model and not reward.role):
        with torch.device("meta"):
            shapes = AutoModelForSequenceClassification.from_config(
                load_config(model), trust_remote_code=model.trust_remote_code
            )
        total += shapes.num_parameters() * compute_dtype(model, device_type).itemsize
    return total
