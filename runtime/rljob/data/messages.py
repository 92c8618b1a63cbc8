"""Messages, tool calls and tool schemas, from the forms in which datasets hold them to the one that templates take."""

import ast
import functools
import json
import re
from typing import Any

from rljob.core.episode import IMAGE_MARK, Message
from rljob.data import is_blank
from rljob.errors import UserError

ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

_MESSAGES_AS_TEXT = re.compile(r"""\s*"?\[\s*\{\s*\\?["'](role|content|from|value|name|tool_calls)\\?["']\s*:""")
_MESSAGE_KEY = re.compile(r"""["'](role|from)\\?["']\s*:""")
_TOOLS_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_TOOL_KEY = re.compile(r"""["'](function|parameters|input_?[sS]chema)["']\s*:""")
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
}
_USUAL_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "ai": "assistant",
}


def turns_in(prompt: Any) -> list[Any] | None:
    """The items of a prompt that is a list of messages, also if it was saved as text. None for any other prompt."""
    if isinstance(prompt, list) and prompt:
        return [_decoded_or_kept(item) for item in prompt]
    if not isinstance(prompt, str) or not _MESSAGES_AS_TEXT.match(prompt) or not _MESSAGE_KEY.search(prompt):
        return None
    try:
        turns = _decoded_or_kept(_decoded(prompt))  # it may have been encoded twice
    except ValueError:
        if re.search(r"\}\s*\]", prompt) and not prompt.rstrip().endswith("]"):  # a question about such a list
            return None
        raise UserError(
            f"the prompt looks like messages saved as text, but is neither valid JSON nor Python: {prompt!r:.100}. "
            "Fix the row, or save the messages as a list, in JSON Lines or Parquet."
        ) from None
    has_text = isinstance(turns, list) and any(
        is_sharegpt([turn]) or _has_keys(turn, "role", "content") for turn in turns
    )
    return turns if has_text else None


def is_sharegpt(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and _has_keys(turns[0], "from", "value")


def checked_messages(turns: list[Any]) -> list[Message]:
    """Copies of the turns, with text for content and without the empty fields that Parquet adds."""
    checked = []
    for turn in turns:
        copy = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
        if "role" not in copy and isinstance(copy.get("from"), str):
            copy = _from_sharegpt(copy)
        content = copy.get("content", "" if "tool_calls" in copy else None)
        if isinstance(content, list) and all(is_image(part) or _is_text(part) for part in content):
            content = "".join(IMAGE_MARK if is_image(part) else part["text"] for part in content)
        if not isinstance(copy.get("role"), str) or not isinstance(content, str):
            raise UserError(f"a message needs a role, and text or images as its content, but one is {turn!r:.100}.")
        checked.append(copy | {"content": content})
    return checked


def usual_role(role: str) -> str:
    """`user` for `human` or `User`, and the like. Many chat templates drop a message whose role they do not know."""
    return _USUAL_ROLES.get(role.strip().lower(), role)


def is_taught(message: Message) -> bool:
    """Whether SFT trains on a message. As in OpenAI's format, a weight of 0 leaves one of the assistant's out."""
    return usual_role(message["role"]) == "assistant" and message.get("weight", 1) != 0


def without_last_reply(messages: list[Message]) -> list[Message]:
    end = len(messages)
    while end and usual_role(messages[end - 1]["role"]) == "assistant":
        end -= 1
    return messages[:end]


def with_plain_calls(messages: list[Message], turns: list[Any]) -> list[Message]:
    """Messages whose tool calls have objects for arguments, as chat templates expect. `turns` are as the row has them.

    Arrow gives all objects of a column the same keys, and null for those that one lacks. The user's own message then
    has `tool_calls: null`, and that tells such nulls from meant ones, also in a JSON file that was made from Parquet.
    """
    is_padded = any(isinstance(turn, dict) and turn.get("tool_calls", ()) is None for turn in turns)
    plain = []
    for message in messages:
        calls = _decoded_or_kept(message.get("tool_calls"))
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        if not is_blank(calls):
            calls = [_decoded_or_kept(call) for call in (calls if isinstance(calls, list) else [calls])]
            message["tool_calls"] = [_plain_call(_without_nulls(call) if is_padded else call) for call in calls]
        plain.append(message)
    return plain


def tool_schemas(cell: Any) -> list[ToolSchema] | None:
    """A cell's tools, in the form that chat templates take. None if it holds something else, such as their names."""
    if is_blank(cell) or cell in ("[]", "null", {}):
        return []
    if isinstance(cell, str) and _TOOLS_AS_TEXT.match(cell):
        try:
            cell = _decoded(cell)
        except ValueError:
            if not _TOOL_KEY.search(cell):
                return None
            raise UserError(f"the tools are neither valid JSON nor Python: {cell!r:.100}. Fix the row.") from None
    items = [_decoded_or_kept(item) for item in (cell if isinstance(cell, list) else [cell])]
    # No part of a JSON schema is null but a default or a constant, and those are Arrow's too if any other is.
    meant = _without_nulls(items, kept=("default", "const"))
    functions = [_function_in(item) for item in (items if meant == items else _without_nulls(items))]
    if not any(functions):
        return None
    for item, function in zip(items, functions, strict=True):
        if not function or not isinstance(function.get("name"), str):
            raise UserError(f"a tool needs a name and its parameters, but one is {item!r:.100}. Fix the row.")
    return [{"type": "function", "function": function} for function in functions]


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _has_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    speaker = turn["from"].lower()
    if speaker not in _SHAREGPT_ROLES:
        raise UserError(
            f"a message is from {turn['from']!r:.60}, which is none of system, human, gpt, function_call and "
            "observation. Rename it, with data.transform."
        )
    if speaker == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": turn.get("value")}
    return {"role": _SHAREGPT_ROLES[speaker], "content": turn.get("value")}


def _plain_call(call: Any) -> dict[str, Any]:
    function = _decoded_or_kept(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a name and arguments, but one is {call!r:.100}. Fix the row.")
    written = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(written) else _decoded_or_kept(written)
    if not isinstance(arguments, dict):
        raise UserError(f"a tool call's arguments are not a JSON object: {written!r:.100}. Fix the row.")
    if "function" in call:
        return call | {"function": function | {"arguments": arguments}}
    own = {key: call[key] for key in ("id",) if key in call}
    return {"type": "function", **own, "function": {"name": function["name"], "arguments": arguments}}


def _function_in(tool: Any) -> dict[str, Any] | None:
    """The part of a tool with its name, its description and its parameters, if it is a tool."""
    if not isinstance(tool, dict):
        return None
    inner = _decoded_or_kept(tool.get("function"))
    if isinstance(inner, dict):
        tool = inner
    elif tool.keys() - {"type"} != {"name", "description"} and not any(key in tool for key in _PARAMETER_KEYS):
        return None
    function = {"parameters" if key in _PARAMETER_KEYS else key: value for key, value in tool.items() if key != "type"}
    parameters = _decoded_or_kept(function.get("parameters", {}))
    if not isinstance(parameters, dict):
        raise UserError(f"a tool's parameters are not a JSON schema: {parameters!r:.100}. Fix the row.")
    is_bare = "properties" not in parameters and all(isinstance(each, dict) for each in parameters.values())
    if is_bare and (parameters or "parameters" not in function):  # only the properties, as in xLAM's rows
        parameters = {"type": "object", "properties": parameters}
    return function | {"parameters": parameters}


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, kept) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return value


def _decoded_or_kept(value: Any) -> Any:
    """The list or object that a text spells, also if it was encoded twice. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        decoded = _decoded(value)
        decoded = _decoded(decoded) if isinstance(decoded, str) else decoded
    except ValueError:
        return value
    return decoded if isinstance(decoded, list | dict) else value


@functools.lru_cache(maxsize=8)  # a row's cell is read for its messages, its images and its answer
def _decoded(text: str) -> Any:
    """JSON, or what pandas writes into a CSV cell for Python's lists and NumPy's arrays. Raises ValueError."""
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # NumPy parts the items of an array with a line break, which no string in such a text holds.
            tree = ast.parse(re.sub(r"\}\r?\n *\{", "}, {", text.strip()), mode="eval")
            return json.loads(json.dumps(ast.literal_eval(_ArraysAsLists().visit(tree))))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:  # the last two for deep nesting
        raise ValueError(str(error)) from None


class _ArraysAsLists(ast.NodeTransformer):
    """Rewrites NumPy's `array([...])` as the list inside."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node
