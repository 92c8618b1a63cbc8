"""What the endpoint's three APIs share: a request and an answer in our own form, and the means to read a request."""

import base64
import functools
import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from rljob.core import reasoning
from rljob.core.episode import Message, StopReason, shared_length
from rljob.models.tool_calls import Schema, ToolCall

Json = dict[str, Any]

PARTS = "parts"  # of a message with images, until it is rendered: its texts and image files, in order

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
_HISTORIES_KEPT = 8  # for sub-agents that take turns


class Refusal(Exception):
    """An error that a client gets in place of a reply."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.code = code


@dataclass(frozen=True)
class ModelCall:
    """One request for a reply."""

    model: str  # any name means the policy
    messages: list[Message]  # as chat templates take them, with an assistant's reasoning in `reasoning_content`
    tools: list[Schema]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    max_tool_calls: int | None = None
    stream: bool = False
    parameters: Json = field(default_factory=dict)  # those that shape the response, in the API's own form

    def __post_init__(self) -> None:
        if not self.messages:
            raise Refusal("the request has no messages.")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise Refusal(f"the limit on the reply's tokens is {self.max_tokens}. Make it 1 or more.")
        if len(self.stop) > MAX_STOPS or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in self.stop):
            raise Refusal(f"give at most {MAX_STOPS} stop sequences, each of 1 to {MAX_STOP_CHARACTERS} characters.")


@dataclass(frozen=True)
class Answer:
    """A reply as a client is shown it."""

    reasoning: str
    text: str
    tool_calls: dict[str, ToolCall]  # by id
    stop_reason: StopReason
    stop_text: str | None  # the request's own stop sequence that ended it
    input_tokens: int
    output_tokens: int
    reasoning_tokens: int
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def has_text(self) -> bool:
        """Whether it has a part for text. One without calls always has, since clients index it."""
        return bool(self.text) or not self.tool_calls


class _ReadHistory(NamedTuple):
    """An earlier request's items, and the messages that they gave."""

    items: list[Any]
    messages: list[Message]
    # After each item: how many messages there were, and the last of them, to which a later item may have added.
    ends: list[tuple[int, list[Message]]]

    def beginning(self, items: int) -> "_ReadHistory":
        count, last = self.ends[items - 1]
        return _ReadHistory(self.items[:items], self.messages[: count - len(last)] + last, self.ends[:items])


class Api(ABC):
    """One provider's wire format. An instance serves one episode, and reads only what is new in each request."""

    def __init__(self) -> None:
        self._histories: deque[_ReadHistory] = deque(maxlen=_HISTORIES_KEPT)
        self._last_tools: tuple[Any, list[Schema]] = ([], [])

    @abstractmethod
    def read(self, body: Json) -> ModelCall:
        """Raises Refusal for a request that is malformed, or asks for what we cannot do."""

    @abstractmethod
    def response(self, call: ModelCall, answer: Answer) -> Json: ...

    @abstractmethod
    def events(self, call: ModelCall, answer: Answer) -> Iterator[str]:
        """The response as server-sent events."""

    @staticmethod
    @abstractmethod
    def error(refusal: Refusal) -> Json: ...

    @staticmethod
    @abstractmethod
    def context_full(length: int, limit: int) -> Refusal:
        """The provider's own words for a prompt that is too long, since agents look for them."""

    def error_event(self, refusal: Refusal) -> str:
        """An error in a stream that has begun."""
        return event(self.error(refusal))

    @abstractmethod
    def _item(self, item: Json, where: str) -> list[Message]:
        """The messages in one item of a request's history."""

    @abstractmethod
    def _tool(self, tool: Json, where: str) -> Schema: ...

    def _history(self, items: Any, param: str, system: str = "") -> tuple[list[Any], list[Message]]:
        """A request's items, of which the repeated ones take no more memory, and its conversation."""
        require_list(items, param, MAX_MESSAGES)
        lengths = [shared_length(each.items, items) for each in self._histories]
        shared = max(lengths, default=0)
        read = _ReadHistory([], [], [])
        if shared:
            best = lengths.index(shared)
            read = self._histories[best].beginning(shared)
            if 2 * shared > len(self._histories[best].items):
                del self._histories[best]
        for index in range(shared, len(items)):
            where = f"{param}[{index}]"
            for message in self._item(without_nulls(items[index], where), where):
                _append(read.messages, message)
            read.items.append(items[index])
            read.ends.append((len(read.messages), read.messages[-1:]))
        self._histories.append(read)
        opening: list[Message] = [{"role": "system", "content": system}] if system else []
        for message in read.messages[:1]:
            _append(opening, message)
        return read.items, opening + read.messages[1:]

    def _tools(self, tools: Any) -> list[Schema]:
        if tools != self._last_tools[0]:
            require_list(tools, "tools", MAX_TOOLS)
            places = [f"tools[{index}]" for index in range(len(tools))]
            schemas = [self._tool(without_nulls(tool, at), at) for tool, at in zip(tools, places, strict=True)]
            self._last_tools = tools, schemas
        return self._last_tools[1]


def _append(messages: list[Message], message: Message) -> None:
    """Adds a message, so that each of the model's turns is one.

    Only the first can be the system's, since chat templates refuse a later one or leave it out.
    """
    role = message["role"]
    last = messages[-1] if messages and messages[-1]["role"] == role else None
    if role == "assistant" and last and _completes(last, message):
        calls = last.get("tool_calls", []) + message.get("tool_calls", [])
        whole = last | message | {"content": last["content"] + message["content"]}
        messages[-1] = whole | {"tool_calls": calls} if calls else whole
    elif role == "system" and last:
        messages[-1] = {"role": role, "content": f"{last['content']}\n\n{message['content']}"}
    elif role == "system" and messages:
        messages.append(message | {"role": "user"})
    else:
        messages.append(message)


def _completes(first: Message, second: Message) -> bool:
    """Whether two messages of the assistant are parts of one turn: its reasoning, its text and its calls."""
    if "reasoning_content" in second:
        return False
    return not first["content"] or ("tool_calls" in second and not second["content"])


def check_parameters(body: Json, accepted: Collection[str], fixed: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuses a parameter unless it is accepted with any value, or has one of the values that are fixed for it."""
    for name, value in body.items():
        if name in accepted or value in fixed.get(name, ()):
            continue
        remedy = f"Set it to {json.dumps(fixed[name][0])}, or leave it out." if name in fixed else "Leave it out."
        raise Refusal(f"{shown(value)} is not supported. {remedy}", name[:100], code="unsupported_parameter")


def checked(kind: Any, value: Any, where: str = "") -> Any:
    """A value, validated as one of the provider's own request types."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(f"{first['msg']}.", ".".join(filter(None, [where, *map(str, first["loc"][:1])]))) from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def without_nulls(value: Any, where: str) -> Json:
    """An object without its null fields, which clients send for those that are not set."""
    if not isinstance(value, dict):
        raise Refusal(f"{shown(value)} is not an object.", where)
    return {name: each for name, each in value.items() if each is not None}


def require_list(value: Any, where: str, most: int) -> None:
    if not isinstance(value, list):
        raise Refusal(f"{shown(value)} is not a list.", where)
    if len(value) > most:
        raise Refusal(f"it has {len(value):,} items, and at most {most:,} are allowed.", where)


def shown(value: Any) -> str:
    return f"{json.dumps(value):.80}"


def texts_of(content: Any, where: str) -> list[str]:
    """The texts of a content that is one text, or a list of parts."""
    if isinstance(content, str):
        return [content]
    require_list(content, where, MAX_MESSAGES)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else part
        is_text = kind in ("text", "input_text", "output_text", "reasoning_text", "summary_text")
        if not (is_text and isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise Refusal(f"a part of type {shown(kind)} is not supported here.", where)
    return [part["text"] for part in content]


def text_of(content: Any, where: str) -> str:
    return "\n".join(texts_of(content, where))


def content_of(content: Any, where: str) -> Message:
    """The fields of a user's message or a tool's result. One with images also has `PARTS`."""
    if not isinstance(content, list) or not any(map(_is_image, content)):
        return {"content": text_of(content, where)}
    parts: list[str | bytes] = []
    for is_image, equals in itertools.groupby(content, _is_image):
        run = list(equals)
        parts += [_image_file(part, where) for part in run] if is_image else [text_of(run, where)]
    return {"content": "".join(part for part in parts if isinstance(part, str)), PARTS: parts}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image", "image")


def _image_file(part: Json, where: str) -> bytes:
    match part:
        case {"source": {"type": "base64", "data": str(encoded)}}:
            pass
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}} if url.startswith("data:"):
            encoded = url.partition(";base64,")[2]
        case _:
            raise Refusal("an image must be in the request, in base64. No URL or file is fetched.", where)
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise Refusal(f"an image is not in base64: {error}.", where) from None


def split_reasoning(completion: str) -> tuple[str, str]:
    """The reasoning with which a turn opens, and the rest."""
    if not completion.lstrip().startswith(reasoning.OPEN):
        return "", completion
    thought, _, rest = completion.lstrip().removeprefix(reasoning.OPEN).partition(reasoning.CLOSE)
    return thought.strip(), rest.lstrip()


def assistant_message(text: str, thought: str = "", calls: Collection[Json] = ()) -> Message:
    """A turn of the model in a request. Some clients put its reasoning back in its text."""
    inline, text = split_reasoning(text)
    message: Message = {"role": "assistant", "content": text}
    if thought.strip() or inline:
        message["reasoning_content"] = thought.strip() or inline
    if calls:
        message["tool_calls"] = list(calls)
    return message


def call_entry(id: str, name: str, arguments: str | Json, where: str = "") -> Json:
    """One of a message's `tool_calls`."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            raise Refusal(f"the arguments {shown(arguments)} are not valid JSON.", where) from None
    if not isinstance(arguments, dict):
        raise Refusal(f"the arguments {shown(arguments)} are not an object.", where)
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}


def result_message(id: Any, content: Any, where: str) -> Message:
    if not isinstance(id, str):
        raise Refusal("a result needs the id of its call.", where)
    return {"role": "tool", "tool_call_id": id} | content_of(content, where)


def tool_schema(tool: Json, parameters: Json | None, where: str) -> Schema:
    """A function as chat templates take it. `strict` is beside it, and is not shown to the model."""
    for name in ("input_examples", "defer_loading"):
        if tool.get(name):
            raise Refusal("it is not supported. Leave it out.", f"{where}.{name}")
    parameters = parameters or {"type": "object", "properties": {}}
    checked(dict[str, Json | bool], parameters.get("properties", {}), f"{where}.properties")
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function} | ({"strict": True} if tool.get("strict") else {})


def event(data: Json) -> str:
    """A server-sent event, named by its type if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
