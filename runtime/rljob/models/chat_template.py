"""Renders messages as text with a chat template, in the form that this template wants them.

What we need to know of a template, such as whether it shows tools, we learn by rendering stand-ins.
"""

import functools
import itertools
import re
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from rljob.core.episode import IMAGE_DIGESTS, IMAGE_MARK, Message
from rljob.errors import UserError
from rljob.models import tool_calls
from rljob.models.images import Images
from rljob.models.tool_calls import Schema

MARK = "rljob0turn0mark"
QUESTION: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": MARK}
RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": ""}


class ChatTemplate:
    """A tokenizer's chat template, with the job's variables for it."""

    def __init__(self, tokenizer: Any, images: Images | None, template_args: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._images = images
        self._template_args = template_args

    def render(
        self, conversations: list[list[Message]], tools: list[Schema] | None = None, opens_turn: bool = True
    ) -> list[str]:
        if self._takes_arguments_as_text:
            conversations = [list(map(tool_calls.with_arguments_as_text, talk)) for talk in conversations]
        if self._images or self._takes_parts:
            conversations = [[each | {"content": self._content(each)} for each in talk] for talk in conversations]
        texts = self._apply(conversations, tools, opens_turn)
        return list(map(self._images.framed, texts)) if self._images else texts

    def probe(self, messages: list[Message], opens_turn: bool = True) -> str:
        """How the template renders stand-ins, or nothing if it refuses them. It may still take the job's rows."""
        for opening in ([], [{"role": "system", "content": "?"}]):
            with suppress(UserError):
                return self.render([opening + messages], opens_turn=opens_turn)[0]
        return ""

    def after(self, turn: Message, messages: list[Message]) -> str:
        _, found, rest = self.render([[QUESTION, turn, *messages]])[0].rpartition(MARK)
        if not found:
            raise UserError("the chat template leaves out the model's earlier turns. Set model.chatTemplate.")
        return rest

    def with_results_placed(self, messages: list[Message]) -> list[Message]:
        """The messages with tools' results as the user's, if the template has no place for them."""
        if self.knows_tools:
            return messages
        placed: list[Message] = []
        for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if not are_results:
                placed += run
            elif self._takes_turns_strictly:
                placed.append(_as_user(list(run)))
            else:
                placed += [_as_user([result]) for result in run]
        return placed

    def with_calls_written(self, messages: list[Message]) -> list[Message]:
        """Puts a prompt's earlier tool calls in its text, if the template would leave them out."""
        if not any("tool_calls" in message for message in messages) or MARK in self.rendered_call:
            return messages
        return [tool_calls.written_out(message) for message in messages]

    @functools.cached_property
    def between_turns(self) -> str:
        """What the template writes between the model's message and the user's next."""
        rendered = self.probe([QUESTION, ANSWER, QUESTION | {"content": MARK}])
        return "".join(rendered.split(MARK)[1:-1][:1])

    @functools.cached_property
    def turn_opening(self) -> str:
        """What it writes between the user's last message and the model's first token."""
        return self.probe([QUESTION | {"content": MARK}]).partition(MARK)[2]

    @functools.cached_property
    def after_last_turn(self) -> str:
        """What it writes after the model's message where that ends the conversation."""
        return self.probe([QUESTION, ANSWER], opens_turn=False).partition(MARK)[2]

    @functools.cached_property
    def knows_tools(self) -> bool:
        """Whether calls and results are in the template's own format."""
        return self.shows_tools or (self._takes_arguments_as_text and MARK in self.rendered_call)

    @functools.cached_property
    def shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": MARK, "description": "", "parameters": parameters}}
        return MARK in self.render([[QUESTION]], [tool])[0]

    @functools.cached_property
    def rendered_call(self) -> str:
        return self.probe([QUESTION, calling([RESULT]), RESULT])

    @functools.cached_property
    def example_call(self) -> str:
        """A turn with one call, in which words stand for the name and the arguments."""
        call = {"type": "function", "function": {"name": "NAME", "arguments": '{"PARAMETER": VALUE}'}}
        rendered = self.probe([QUESTION, ANSWER | {"tool_calls": [call]}], opens_turn=False)
        return rendered.partition(MARK)[2]

    @functools.cached_property
    def _takes_turns_strictly(self) -> bool:
        """Whether the template refuses two of the user's messages in a row, as Gemma's does."""
        return not self.probe([QUESTION, QUESTION])

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek-V3's templates do. Models distilled from it have its template, but neither its calls nor tokens."""
        opening = tool_calls.DEEPSEEK_CALL
        return opening in str(self._tokenizer.chat_template) and opening in self._tokenizer.get_added_vocab()

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template wants a message's content as a list of parts, as most for images do."""
        wanted = self._images.mark if self._images else MARK
        with suppress(UserError):
            if not self._images and MARK in self._apply([[QUESTION | {"content": MARK}]])[0]:
                return False
        with suppress(UserError):
            content = self._parts(IMAGE_MARK + MARK if self._images else MARK)
            return wanted in self._apply([[QUESTION | {"content": content}]])[0]
        return False

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if self._takes_parts:
            return self._parts(message["content"])
        assert self._images
        return message["content"].replace(IMAGE_MARK, self._images.mark)

    def _parts(self, text: str) -> list[dict[str, str]]:
        if not self._images:
            return [{"type": "text", "text": text}]
        pieces = [piece for piece in re.split(f"({IMAGE_MARK})", text) if piece] or [""]
        return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]

    def _apply(
        self, conversations: list[list[Message]], tools: list[Schema] | None = None, opens_turn: bool = True
    ) -> list[str]:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": opens_turn}
        try:
            return self._tokenizer.apply_chat_template(conversations, **self._template_args | options)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the chat template failed: {error}. Change the messages, or set model.chatTemplate."
            ) from None


def calling(results: list[Message]) -> Message:
    """A stand-in for the turn that led to these results. It has one call, since some templates allow no more."""
    function = {"name": results[0].get("name", "f"), "arguments": {"x": MARK}}
    call = {"type": "function", "id": results[0].get("tool_call_id", "call00000"), "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _as_user(results: list[Message]) -> Message:
    content = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    digests = [digest for result in results for digest in result.get(IMAGE_DIGESTS, ())]
    return {"role": "user", "content": content} | ({IMAGE_DIGESTS: digests} if digests else {})
