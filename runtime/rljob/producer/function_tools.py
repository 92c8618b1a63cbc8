"""Python functions as tools. `serve` runs in a pool's process."""

import inspect
import json
import typing
from collections.abc import Callable
from typing import Any

from rljob import usercode
from rljob.errors import UserError


def tool(function: Callable | None = None, *, name: str | None = None, description: str | None = None) -> Any:
    """Gives a tool another name or description than its function's own. A plain function needs no decorator."""

    def mark(function: Callable) -> Callable:
        vars(function).update(tool_name=name, tool_description=description)
        return function

    return mark(function) if function else mark


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[The output was cut off after {limit} characters.]"


def serve(reference: str, field: str, limit: int) -> Callable[..., Any]:
    """The handler of calls: a function of a tool's name, arguments and row. With no name, it describes its tools."""
    import pydantic

    function = usercode.load(reference, f"{field}.function")
    schema, model = _described(function, f"{field}.function is {reference!r}")
    takes_row = "row" in inspect.signature(function).parameters

    def call(name: str | None, arguments: dict[str, Any], row: dict[str, Any]) -> Any:
        if not name:
            return [schema]
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            wrong = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise UserError(f"wrong arguments. {wrong}") from None
        values = {model.model_fields[key].alias: getattr(checked, key) for key in checked.model_fields_set}
        return function(**values, **({"row": row} if takes_row else {}))

    def as_text(result: Any, name: str | None, *_: Any) -> Any:
        if not name:
            return result
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return clipped(text, limit)

    return usercode.followed_by(call, as_text, usercode.is_async(function))


def _described(function: Any, subject: str) -> tuple[dict[str, Any], Any]:
    """A function's schema as a tool, and a pydantic model of its arguments."""
    import docstring_parser
    import pydantic

    if not inspect.isroutine(function):
        raise UserError(f"{subject}, which is not a function.")
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    description = getattr(function, "tool_description", None) or (docstring.description or "").strip()
    if not description:
        raise UserError(f"{subject}, which has no docstring. Add one that tells the model what the tool does.")
    meanings = {parameter.arg_name: parameter.description for parameter in docstring.params}
    types = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "row":
            continue
        if name not in types or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"{subject}, whose parameter `{name}` needs a name and a type, as in `{name}: str`.")
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        meaning: dict[str, Any] = {"description": meanings[name]} if name in meanings else {}
        # Under an alias, because pydantic keeps names such as `schema` and `json` for itself.
        fields[f"field_{name}"] = (types[name], pydantic.Field(default, alias=name, **meaning))
    try:
        model = pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        parameters = model.model_json_schema()
    except pydantic.PydanticUserError:
        raise UserError(f"{subject}, which has a parameter of a type that JSON cannot hold. Use plain types.") from None
    del parameters["title"], parameters["additionalProperties"]  # they would cost tokens in every prompt
    for described in parameters["properties"].values():
        described.pop("title", None)
    name = getattr(function, "tool_name", None) or function.__name__
    return {"name": name, "description": description, "parameters": parameters}, model
