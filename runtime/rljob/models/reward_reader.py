"""What a reward model reads of a conversation, and which of its outputs is the reward. This needs no weights."""

from contextlib import suppress
from typing import Literal, NamedTuple

from jinja2 import TemplateError
from pydantic import Field

from rljob.core.episode import Message
from rljob.core.reasoning import THINK
from rljob.errors import UserError
from rljob.models.control_tokens import ControlTokens, control_names
from rljob.models.resolve import load_config, model_folder
from rljob.rewards.settings import checked_args
from rljob_api.rewards import Reward
from rljob_api.section import Section


class Settings(Section):
    """A reward's `args`."""

    label: str | int | None = None
    max_tokens: int | None = Field(None, ge=8)
    too_long: Literal["cut", "fail"] = "cut"
    batch_tokens: int = Field(8192, ge=1)


class Text(NamedTuple):
    inputs: dict[str, list[int]]  # the ids, the mask and, for some encoders, the segments
    was_cut: bool

    @property
    def length(self) -> int:
        return len(self.inputs["input_ids"])


class Reader:
    def __init__(self, reward: Reward) -> None:
        from transformers import AutoTokenizer

        assert reward.model
        self.model, self.settings = reward.model, checked_args(Settings, reward.args, "args")
        self.config = load_config(reward.model)
        if self.model.lora:
            raise UserError("model.lora is set, but a reward model is never trained. Merge the adapter, and remove it.")
        kinds = [*(self.config.architectures or []), *getattr(self.config, "auto_map", {})]
        if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(
                f"model.name: {self.model.name!r} is a {(kinds or [self.config.model_type])[0]}, which gives no score. "
                "Name a sequence classifier, or ask a generative judge from an http or python reward."
            )
        folder = model_folder(self.model, weights=False)
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.model.trust_remote_code)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"model.name: cannot load the tokenizer of {self.model.name!r}: {cause}") from None
        self._tokenizer.chat_template = self.model.chat_template or self._tokenizer.chat_template
        self._controls = ControlTokens(self._tokenizer, control_names(self._tokenizer, self._frame()) - {*THINK.markup})
        self.label = _label(self.settings.label, self.config.id2label)
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self._limit = min(filter(None, (self.settings.max_tokens, positions, self._tokenizer.model_max_length)))

    def read(self, messages: list[Message]) -> Text:
        inputs = self.encode(messages)
        if (length := len(inputs["input_ids"])) <= self._limit:
            return Text(inputs, False)
        if self.settings.too_long == "fail":
            raise UserError(f"the conversation has {length:,} tokens, and the reward model reads {self._limit:,}")
        # Both ends stay: one holds the question, the other the conclusion, and the score is read at one of them.
        head = self._limit // 2
        return Text({name: ids[:head] + ids[head - self._limit :] for name, ids in inputs.items()}, True)

    def encode(self, messages: list[Message]) -> dict[str, list[int]]:
        """The policy must not learn to forge the end of its turn, and so to write the rest of what is judged."""
        messages = self._controls.as_text(messages)
        if self._tokenizer.chat_template:
            return self._controls.inputs(self._render(messages), add_special_tokens=False)
        question = "\n".join(message["content"] for message in messages[:-1] if message["role"] == "user")
        return self._controls.inputs(question, messages[-1]["content"], add_special_tokens=True)

    def _frame(self) -> list[str]:
        """What the template writes around messages, if there is a template and it takes these."""
        with suppress(UserError):
            return [self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "?"}])]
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
