"""An outside agent's conversations: how a reply is shown to it, and how a later request is known to repeat that reply.

A client never sends a reply back as it was sampled. Calls are parsed, and their arguments printed anew; text is
stripped; reasoning is moved or dropped. So a reply is known by what the client was shown, at its place in the history.
"""

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jsonschema
import pydantic_core
import referencing

from rljob.core.episode import CUT_OFF, Message
from rljob.errors import GroupFailed
from rljob.models import tool_calls
from rljob.models.chat import Chat
from rljob.models.tool_calls import MalformedCall, Schema, ToolCall
from rljob.producer.endpoint.api import PARTS, Answer, ModelCall, Refusal, call_entry, split_reasoning
from rljob.producer.session import ContextFull, Reply, Session

_SLICE = 1 << 14  # characters that are tokenised at a time, while it is in doubt whether a request can fit at all
# What some formats write around calls, and their parsers pass over: tags, and gpt-oss's channel.
_AROUND_CALLS = re.compile(r"<[^\s<>]{0,30}[ _▁\uff5c]calls?(?![a-z])[^\s<>]{0,9}>|<\|channel\|>\w+\s*\Z")


@dataclass(eq=False)
class Exchange:
    """One call that was answered."""

    parent: "Exchange | None"  # whose reply it went on from
    tools: list[Schema]
    heard: list[Message]  # the request's messages after that reply
    index: int  # of its own reply among the messages
    reply: Reply
    answer: Answer
    repeated_as: Message | None = None  # the message that last did

    def is_in(self, messages: list[Message]) -> bool:
        """Whether the messages repeat it, given that they repeat its parent."""
        if self.index >= len(messages) or messages[self.index - len(self.heard) : self.index] != self.heard:
            return False
        message = messages[self.index]
        if message != self.repeated_as:
            if not self._is_spelt_by(message):
                return False
            self.repeated_as = message
        return True

    def has_ids_of(self, message: Message) -> bool:
        return [call["id"] for call in message.get("tool_calls", ())] == list(self.answer.tool_calls)

    def _is_spelt_by(self, message: Message) -> bool:
        answer = self.answer
        # A text that opens with more reasoning comes back in two parts, like one that a client has put together.
        inline, rest = split_reasoning(answer.text)
        texts = {(text + end).strip() for text in (answer.text, rest) for end in ("", answer.stop_text or "")}
        calls = [ToolCall(**call["function"]) for call in message.get("tool_calls", ())]
        return (
            message["role"] == "assistant"
            and message["content"].strip() in texts
            and calls == list(answer.tool_calls.values())
            and message.get("reasoning_content", inline) in (answer.reasoning, inline)
        )


class Conversations:
    """The calls of one episode. Each goes on from the sampled tokens of the last reply that it repeats."""

    def __init__(self, session: Session, response_template: dict[str, Any] | None) -> None:
        self.exchanges: list[Exchange] = []  # in the order in which their replies ended
        self.tool_calls = 0
        self._session = session
        self._chat = session.group.chat
        self._response_template = response_template
        self._most_messages = 0  # of any answered request
        self._longest: tuple[Exchange, list[Message]] | None = None  # that one, unless another had as many

    async def answer(self, call: ModelCall) -> Answer:
        """Samples a reply. Raises ContextFull, or UserError if the chat template refuses the messages."""
        if call.tools and call.max_tool_calls != 0:
            self._response_template = self._response_template or self._chat.response_template()
            if not self._response_template:
                remedy = "Describe it in the job's agent.responseTemplate."
                raise Refusal(f"this model's format of tool calls is unknown. {remedy}", "tools")
        parent, heard = self._resume(call)
        new, tools = await self._to_render(call, parent, heard)
        earlier = parent.reply if parent else None
        reply = await self._session.sample_after(earlier, new, tools, call.max_tokens, call.stop)
        answer = self._shown(call, reply)
        if answer.tool_calls:
            entries = [call_entry(id, each.name, each.arguments) for id, each in answer.tool_calls.items()]
            reply.messages[-1]["tool_calls"] = entries
        self.exchanges.append(Exchange(parent, call.tools, heard, len(call.messages), reply, answer))
        if len(call.messages) >= self._most_messages:
            self._longest = (self.exchanges[-1], call.messages) if len(call.messages) > self._most_messages else None
            self._most_messages = len(call.messages)
        return answer

    async def count_tokens(self, call: ModelCall) -> int:
        """How many tokens the model would read."""
        parent, heard = self._resume(call)
        new, tools = await self._to_render(call, parent, heard)
        return self._session.count_after(parent.reply if parent else None, new, tools)

    def _resume(self, call: ModelCall) -> tuple[Exchange | None, list[Message]]:
        """The last reply that a request repeats, and its messages after that. Of equal replies, it is the latest."""
        messages = call.messages
        if self._longest:  # most requests go on from it, and then no other can be deeper
            longest, asked = self._longest
            if longest.tools == call.tools and messages[: longest.index] == asked and longest.is_in(messages):
                return longest, messages[longest.index + 1 :]
        repeated: set[Exchange | None] = {None}
        deepest: list[Exchange] = []
        for each in self.exchanges:
            if each.parent in repeated and each.tools == call.tools and each.is_in(messages):
                repeated.add(each)
                if not deepest or each.index > deepest[0].index:
                    deepest = [each]
                elif each.index == deepest[0].index:
                    deepest.append(each)
        last = max(reversed(deepest), key=lambda each: each.has_ids_of(messages[each.index]), default=None)
        return last, messages[last.index + 1 if last else 0 :]

    async def _to_render(
        self, call: ModelCall, parent: Exchange | None, heard: list[Message]
    ) -> tuple[list[Message], list[Schema]]:
        """The new messages and the tools, as the chat template takes them."""
        names: dict[str, str] = {}  # of the functions, by which some templates head a result
        new = []
        for message in call.messages[parent.index : parent.index + 1] if parent else ():
            names |= _names_by_id(message)
        for message in heard:
            names |= _names_by_id(message)
            if PARTS in message:
                fields = await asyncio.to_thread(self._session.group.album.content, message[PARTS])
                message = {name: value for name, value in message.items() if name != PARTS} | fields
            is_result = message["role"] == "tool"
            new.append(message | {"name": names.get(message["tool_call_id"], "unknown")} if is_result else message)
        tools = [{"type": "function", "function": tool["function"]} for tool in call.tools]
        self._refuse_far_too_long([*_texts(new), "" if parent else str(tools)])
        return new, tools

    def _refuse_far_too_long(self, texts: list[str]) -> None:
        """Raises ContextFull without tokenising megabytes, for which all other episodes would have to wait."""
        limit = self._session.group.max_tokens
        text = "".join(texts)
        if len(text) <= 16 * limit:
            return
        tokens = 0
        for end in range(_SLICE, len(text), _SLICE):
            tokens += len(self._chat.encode(text[end - _SLICE : end]))
            if tokens > 2 * limit:
                raise ContextFull("the request is far too long", tokens * len(text) // end, limit - 1)

    def _shown(self, call: ModelCall, reply: Reply) -> Answer:
        stop_text = min((text for text in call.stop if text in reply.completion), key=reply.completion.find, default="")
        thought, text = split_reasoning(reply.completion.partition(stop_text)[0] if stop_text else reply.completion)
        calls = []
        if call.tools and call.max_tool_calls != 0 and reply.stop_reason not in CUT_OFF:
            assert self._response_template
            written = self._chat.after_reasoning(reply.written, reply.opened)
            calls = _calls_in(written, self._response_template, call.tools)[: call.max_tool_calls]
            if calls:
                text = _beside_calls(self._chat, written, self._response_template)
        by_id = {f"call{self.tool_calls + index:05d}": each for index, each in enumerate(calls)}
        self.tool_calls += len(calls)
        thought_tokens = min(len(self._chat.encode(thought)), reply.sampled) if thought else 0
        return Answer(
            thought, text, by_id, reply.stop_reason, stop_text or None, reply.context, reply.sampled, thought_tokens
        )


def _names_by_id(message: Message) -> dict[str, str]:
    """A name that the model made up is cut to plain characters, since templates write it outside the result."""
    calls = message.get("tool_calls", ())
    return {call["id"]: re.sub(r"[^\w.-]", "", call["function"]["name"])[:64] for call in calls}


def _texts(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        yield from (message["content"], message.get("name", ""), message.get("reasoning_content", ""))
        yield from (str(call["function"]) for call in message.get("tool_calls", ()))


def _calls_in(written: str, template: dict[str, Any], tools: list[Schema]) -> list[ToolCall]:
    """A turn's calls. There are none if one of them is malformed, and the client then gets the turn as text."""
    try:
        calls = tool_calls.parse(written, template, tools)
        # Python reads more than a request can bring back: NaN, half of a surrogate pair, and any depth of nesting.
        pydantic_core.from_json(json.dumps([vars(call) for call in calls]), allow_inf_nan=False)
    except (MalformedCall, ValueError, RecursionError):
        return []
    strict = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools if "strict" in tool}
    return calls if all(_fits(call, strict[call.name]) for call in calls if call.name in strict) else []


def _fits(call: ToolCall, schema: dict[str, Any]) -> bool:
    """Whether a strict tool's arguments are as it declares them. With an empty registry, no `$ref` is fetched."""
    try:
        return jsonschema.Draft202012Validator(schema, registry=referencing.Registry()).is_valid(call.arguments)
    except Exception as error:  # the validator raises whatever a wrong schema leads it to
        # No refusal: the reply has been sampled, and would be trained on although the agent never saw it.
        raise GroupFailed(f"the schema of the strict tool {call.name!r} is invalid: {error!s:.200}") from None


def _beside_calls(chat: Chat, written: str, template: dict[str, Any]) -> str:
    """The text that a turn has outside its calls."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    call = load_response_template(template).fields["tool_calls"]
    pieces = []
    start = 0
    while call.open_re and (opening := call.open_re.search(written, start)):
        pieces.append(written[start : opening.start()])
        closing = call.close_re.search(written, opening.end()) if call.close_re else None
        start = closing.end() if closing and closing.end() > start else len(written)
        if start == len(written):
            break
    if not pieces:
        return ""
    text = "\n".join(filter(None, (_AROUND_CALLS.sub("", piece).strip() for piece in [*pieces, written[start:]])))
    return split_reasoning(chat.completion(chat.encode(text), ""))[1].strip() if text else ""
