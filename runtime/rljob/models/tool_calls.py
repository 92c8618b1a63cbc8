"""Finds tool calls in a model's turn, with transformers' response parser."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rljob.core import reasoning

Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


def _calls_only(field: dict[str, Any]) -> dict[str, Any]:
    """A response template for calls. Reasoning is a field too, so that a call which was only thought of is none."""
    thought = {"open": reasoning.OPEN, "close": reasoning.CLOSE, "repeats": True}
    return {"start_anchor": "\0", "fields": {"tool_calls": field | {"repeats": True}, "reasoning": thought}}


# Few tokenizers bring a response template, so these cover the common chat templates. A closing tag counts only where
# one can stand, since an argument may hold the same text.
TAGGED_JSON = _calls_only(
    {"open": "<tool_call>", "close_pattern": r"</tool_call>(?<=[]}]\s*</tool_call>)", "content": "json"}
)
_BARE_JSON = _calls_only({"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', "content": "json"})
# The template puts a line break on each side of a value. Models sometimes leave out a `</parameter>`.
_VALUE_END = r"</parameter>(?=\s*(?:<parameter=|</function>|\Z))|(?<=\n)(?=<parameter=)|\Z"
_TAGGED_XML = _calls_only(
    {
        "open_pattern": r"<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>(?=\s*(?:</tool_call>|<function=|\Z))",
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:{_VALUE_END})"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},  # the shape that the parser types
    }
)


@dataclass(frozen=True)
class ToolCall:
    """One call that the model wrote."""

    name: str
    arguments: dict[str, Any]


class MalformedCall(Exception):
    """A call that cannot be read. The model is told the message."""


def response_template_for(rendered_call: str) -> dict[str, Any] | None:
    """The response template that reads the format in which a chat template writes a call."""
    if "</function>" in rendered_call:
        return _TAGGED_XML
    if "</tool_call>" in rendered_call and "<arg_key>" not in rendered_call:
        return TAGGED_JSON
    return _BARE_JSON if '"parameters"' in rendered_call and "<|eot_id|>" in rendered_call else None


def instructions(tools: list[Schema]) -> str:
    """The text that tells the model of its tools, under a chat template that knows nothing of tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\nTo call one, write:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": VALUE}}\n</tool_call>'
    )


def written_out(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its calls in its text, in the format of `instructions`."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    calls = [f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in functions]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def parse(text: str, template: dict[str, Any], tools: list[Schema]) -> list[ToolCall]:
    """The calls in a turn. Where the format writes every value as text, each gets the type that its tool declares."""
    from transformers.utils.chat_parsing import parse_response

    tools = [_with_types_in_place(tool) for tool in tools]
    try:
        message = parse_response(text, template, prefix="", tools=tools)
        calls = message.get("tool_calls") or []
        checked = [_checked(call) for call in (calls if isinstance(calls, list) else [calls])]
        return [_with_literals_read(call, tools) for call in checked] if template is _TAGGED_XML else checked
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MalformedCall(f"the tool call is malformed: {str(error.__cause__ or error)[:200]}") from None


def _with_types_in_place(tool: Schema) -> Schema:
    """The tool with each `$ref` resolved. The parser follows none, and pydantic declares enums and models by them."""
    parameters = tool["function"].get("parameters") or {}

    def resolved(schema: dict[str, Any] | bool) -> dict[str, Any]:
        if isinstance(schema, bool):  # which JSON Schema allows for "anything"
            return {}
        if "$ref" in schema:
            return parameters.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], schema)
        return schema | {union: list(map(resolved, schema[union])) for union in ("anyOf", "oneOf") if union in schema}

    properties = {name: resolved(schema) for name, schema in parameters.get("properties", {}).items()}
    return {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}


def _with_literals_read(call: ToolCall, tools: list[Schema]) -> ToolCall:
    """Reads the lists and mappings that some templates write as Python prints them, where the parser expects JSON."""
    declared = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    arguments = dict(call.arguments)
    for name, schema in declared.get(call.name, {}).items():
        types = [choice.get("type") for choice in schema.get("anyOf", [schema])]
        if isinstance(arguments.get(name), str) and "string" not in types and ("array" in types or "object" in types):
            with suppress(ValueError, SyntaxError, MemoryError):  # the tool then tells the model what it needs
                arguments[name] = json.loads(json.dumps(ast.literal_eval(arguments[name])))
    return ToolCall(call.name, arguments)


def _checked(call: Any) -> ToolCall:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("it needs a name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments should be an object")
    return ToolCall(call["name"], arguments)
