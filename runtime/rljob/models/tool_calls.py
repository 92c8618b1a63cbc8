"""Finds tool calls in a model's turn, with transformers' response parser."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rljob.core import reasoning

Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


def _calls_only(field: dict[str, Any]) -> dict[str, Any]:
    """A response template for calls. Reasoning is a field too, so that a call which was only thought of is none."""
    thought = {"open": reasoning.OPEN, "close": reasoning.CLOSE, "repeats": True}
    return {"start_anchor": "\0", "fields": {"tool_calls": field | {"repeats": True}, "reasoning": thought}}


def _named_calls(open_pattern: str, close_pattern: str, content: str, **content_args: Any) -> dict[str, Any]:
    """A response template for calls whose opening has the group `name`, and whose body is the arguments."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}  # the shape that the parser types
    patterns = {"open_pattern": open_pattern, "close_pattern": close_pattern}
    return _calls_only(patterns | {"content": content, "content_args": content_args, "transform": transform})


@dataclass(frozen=True)
class CallFormat:
    """How one family of chat templates writes a call."""

    marks: tuple[str, ...]  # what a rendered call has, by which the format is known
    template: dict[str, Any]  # for transformers' parser
    end: str = ""  # the token that ends a turn with calls, where that is not the one that ends others


# Few tokenizers bring a response template, so these cover the common chat templates. A closing tag counts only where
# one can stand, since an argument may hold the same text.
TAGGED_JSON = _calls_only(
    {"open": "<tool_call>", "close_pattern": r"</tool_call>(?<=[]}]\s*</tool_call>)", "content": "json"}
)
_BARE_JSON = _calls_only({"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', "content": "json"})
# The template puts a line break on each side of a value. Models sometimes leave out a `</parameter>`.
_VALUE_END = r"</parameter>(?=\s*(?:<parameter=|</function>|\Z))|(?<=\n)(?=<parameter=)|\Z"
_TAGGED_XML = _named_calls(
    r"<function=(?P<name>[^>\n]+)>",
    r"</function>(?=\s*(?:</tool_call>|<function=|\Z))",
    "xml-inline",
    tag_pattern=rf"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:{_VALUE_END})",
)
_GLM = _named_calls(
    r"<tool_call>\s*(?P<name>[^\s<]+)",
    r"</tool_call>(?<=(?:</arg_value>|<tool_call>\s*[^\s<]+)\s*</tool_call>)",
    "xml-inline",
    tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
)
# The recipient stands before the channel or after it. One that the message before mentions is none.
_HARMONY = _named_calls(
    r"to=functions\.(?P<name>[^\s<]++)(?:(?!<\|end\|>)[^{}\n])*?<\|message\|>", r"<\|(?:call|end)\|>", "json"
)
_BAR = "\uff5c"  # DeepSeek's tags have full-width bars
DEEPSEEK_CALL = f"<{_BAR}tool▁call▁begin{_BAR}>"
_DEEPSEEK_SEPARATOR = f"<{_BAR}tool▁sep{_BAR}>"
_DEEPSEEK_END = f"<{_BAR}tool▁call▁end{_BAR}>"
_DEEPSEEK_FENCED = _named_calls(
    rf"{DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}(?P<name>\S+)\s*```json", rf"```\s*{_DEEPSEEK_END}", "json"
)
_DEEPSEEK = _named_calls(rf"{DEEPSEEK_CALL}\s*(?P<name>[^\s<]+)\s*{_DEEPSEEK_SEPARATOR}", _DEEPSEEK_END, "json")
_DSML = f"{_BAR}DSML{_BAR} ?"
_DEEPSEEK_MARKUP = _named_calls(
    rf'<{_DSML}invoke name="(?P<name>[^"]+)">',
    rf"</{_DSML}invoke>",
    "xml-inline",
    tag_pattern=rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>',
)
_GEMMA = _named_calls(
    r"<\|tool_call>call:(?P<name>[^\s{]+)", r"<tool_call\|>", "json", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
)
_MISTRAL = _named_calls(
    r"\[TOOL_CALLS\]\s*(?P<name>[^\s[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?<=\}\s*)(?=\[TOOL_CALLS\])", "json"
)
_MISTRAL_LIST = _calls_only({"open": "[TOOL_CALLS]", "content": "json"})
# Python's calls, one on a line. A value is a run of strings, brackets with more values in them, and plain characters.
_STRING = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
_OLMO = _named_calls(
    r"(?:<function_calls>|\G(?<=\))[ ,]*\n)\s*(?P<name>[\w.-]+)\(",
    r"\)(?=\s*(?:</function_calls>|\Z)|[ ,]*\n\s*[\w.-]+\()",
    "xml-inline",
    tag_pattern=rf"""(?P<key>[\w-]+)\s*=\s*(?P<value>(?:{_STRING}|[\[{{(](?:(?&value)|,)*+[\]}})]|[^,"'\[\]{{}}()])++)""",
)
FORMATS = (
    CallFormat(("</function>",), _TAGGED_XML),
    CallFormat(("</tool_call>", "<arg_key>"), _GLM, "<|observation|>"),
    CallFormat(("</tool_call>",), TAGGED_JSON),
    CallFormat(('"parameters"', "<|eot_id|>"), _BARE_JSON),
    CallFormat(("to=functions.",), _HARMONY, "<|call|>"),
    CallFormat((DEEPSEEK_CALL, "```json"), _DEEPSEEK_FENCED),
    CallFormat((DEEPSEEK_CALL,), _DEEPSEEK),
    CallFormat((f"{_BAR}DSML{_BAR}",), _DEEPSEEK_MARKUP),
    CallFormat(("<|tool_call>call:",), _GEMMA, "<|tool_response>"),
    CallFormat(("[TOOL_CALLS]", "[ARGS]"), _MISTRAL),
    CallFormat(("[TOOL_CALLS]",), _MISTRAL_LIST),
    CallFormat(("<function_calls>f(",), _OLMO),
)


@dataclass(frozen=True)
class ToolCall:
    """One call that the model wrote."""

    name: str
    arguments: dict[str, Any]


class MalformedCall(Exception):
    """A call that cannot be read. The model is told the message."""


def format_of(rendered_call: str) -> CallFormat | None:
    """The format in which a chat template has written a call of a tool `f`."""
    return next((each for each in FORMATS if all(mark in rendered_call for mark in each.marks)), None)


def instructions(tools: list[Schema], example: str | None = None) -> str:
    """The text that tells the model of its tools, under a chat template that shows none.

    `example` is a call in the template's own format, if it has one.
    """
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = example or '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": VALUE}}\n</tool_call>'
    return f"You can call these tools:\n{listed}\nTo call one, write:\n{example}"


def with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """The message with each call's arguments as JSON, which is how DeepSeek's templates want them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"type": "function", "function": function | {"arguments": text}})
    return message | {"tool_calls": calls}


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
        message = parse_response(text, template, prefix="", tools=None if template is _OLMO else tools)
        checked = [_checked(call) for each in _listed(message.get("tool_calls") or []) for call in _listed(each)]
        if template is _OLMO:
            return [replace(call, arguments={k: _literal(v) for k, v in call.arguments.items()}) for call in checked]
        return [_with_literals_read(call, tools) for call in checked] if template is _TAGGED_XML else checked
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SyntaxError, MemoryError) as error:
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
                arguments[name] = _literal(arguments[name])
    return ToolCall(call.name, arguments)


def _literal(text: str) -> Any:
    """A value as JSON or Python writes it."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
