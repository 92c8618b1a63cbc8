"""Python functions, and verl's classes, as tools. `serve` runs in a pool's process."""

import inspect
import json
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rljob import usercode
from rljob.errors import UserError

if TYPE_CHECKING:  # `import rljob` loads this module, and is faster without pydantic
    from rljob_api.agent import Tool


def tool(function: Callable | None = None, *, name: str | None = None, description: str | None = None) -> Any:
    """Gives a tool another name or description than its function's own. A plain function needs no decorator."""

    def mark(function: Callable) -> Callable:
        vars(function).update(tool_name=name, tool_description=description)
        return function

    return mark(function) if function else mark


def clipped(text: str, spec: "Tool") -> str:
    """A tool's output, truncated as its settings ask."""
    limit = spec.max_output_characters
    if len(text) <= limit:
        return text
    if spec.truncation in (None, "right"):
        return f"{text[:limit]}\n[The output was cut off after {limit} characters.]"
    head = limit // 2 if spec.truncation == "middle" else 0
    return f"{text[:head]}[{len(text) - limit} characters are left out.]{text[head - limit :]}"


def serve(spec: "Tool", field: str) -> Callable[..., Any]:
    """The handler of calls: a function of a tool's name, arguments and row. With no name, it describes its tools."""
    import pydantic

    function = usercode.load(str(spec.function), f"{field}.function")
    subject = f"{field}.function is {spec.function!r}"
    if inspect.isclass(function) and hasattr(function, "execute"):
        return _serve_class(function, spec, subject)
    if spec.args is not None:
        raise UserError(f"{subject}, which is no class with a method `execute`, and so takes no args. Remove them.")
    schema, model = _described(function, subject)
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
        return clipped(text, spec)

    return usercode.followed_by(call, as_text, usercode.is_async(function))


def _serve_class(tool_class: type, spec: "Tool", subject: str) -> Callable[..., Any]:
    """The handler for a tool of verl's, whose every call is an instance that is created, executed and released."""
    import pydantic

    try:
        arguments: dict[str, Any] = {"config": {}, "tool_schema": None} | (spec.args or {})
        if arguments["tool_schema"]:  # verl's tools declare a model of their own for it
            declared = typing.get_type_hints(tool_class.__init__).get("tool_schema", Any)  # type: ignore[misc]
            arguments["tool_schema"] = pydantic.TypeAdapter(declared).validate_python(arguments["tool_schema"])
        tool = tool_class(**arguments)
        schema = pydantic.TypeAdapter(Any).dump_python(tool.tool_schema, exclude_unset=True, exclude_none=True)
        described = schema["function"]
    except Exception as error:
        raise UserError(f"{subject}, which failed on its args: {usercode.describe(error)}") from None

    async def call(name: str | None, arguments: dict[str, Any], row: dict[str, Any]) -> Any:
        if not name:
            return [described]
        by_tool = (row.get("extra_info") or {}).get("tools_kwargs") or {}
        instance, _ = await tool.create(create_kwargs=(by_tool.get(name) or {}).get("create_kwargs") or {})
        try:
            response, *_ = await tool.execute(instance, arguments)
        finally:
            await tool.release(instance)
        if getattr(response, "image", None) or getattr(response, "video", None):
            raise UserError("the tool returned an image or a video, but only text can be shown")
        return clipped(response if isinstance(response, str) else response.text or "", spec)

    return call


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
