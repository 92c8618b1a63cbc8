"""Python functions and classes, verl's among them, as tools. `serve` runs in a pool's process."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rljob import usercode
from rljob.containers.handle import Container
from rljob.errors import UserError
from rljob.producer.parts import Parts, as_parts

if TYPE_CHECKING:  # `import rljob` loads this module, and is faster without pydantic
    from rljob_api.agent import Tool

# In place of a tool's name, these begin and end an episode for a handler that has state.
OPEN = "__init__"
CLOSE = "__del__"


class ToolContext(NamedTuple):
    """The episode that a call belongs to."""

    key: str
    row: dict[str, Any]
    container: Container | None


class Description(NamedTuple):
    """What a handler says of itself."""

    schemas: list[dict[str, Any]]
    has_state: bool = False
    needs_container: bool = False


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


def clipped_parts(parts: Parts, spec: "Tool") -> str | Parts:
    """The same for an output that may have images. They are all kept, and come first if the text is too long."""
    text = "".join(part for part in parts if isinstance(part, str))
    images = [part for part in parts if isinstance(part, bytes)]
    if not images:
        return clipped(text, spec)
    return parts if len(text) <= spec.max_output_characters else [*images, clipped(text, spec)]


def serve(spec: "Tool", field: str) -> Callable[..., Any]:
    """The handler of calls: a function of a tool's name, arguments and context. With no name, it describes itself."""
    function = usercode.load(str(spec.function), f"{field}.function")
    subject = f"{field}.function is {spec.function!r}"
    if inspect.isclass(function):
        is_verls = hasattr(function, "execute") and hasattr(function, "create")
        return _serve_verl(function, spec, subject) if is_verls else _serve_instances(function, spec, subject)
    if spec.args is not None:
        raise UserError(f"{subject}, which is no class, and so takes no args. Remove them.")
    typed = _TypedFunction(function, subject)

    def call(name: str | None, arguments: dict[str, Any], context: ToolContext) -> Any:
        if not name:
            return Description([typed.schema], needs_container="container" in typed.given)
        return function(**typed.values(arguments, context))

    return usercode.followed_by(call, functools.partial(_as_output, spec), usercode.is_async(function))


def _serve_instances(tool_class: type, spec: "Tool", subject: str) -> Callable[..., Any]:
    """The handler for a class whose public methods are tools. Each episode has an instance."""
    args = spec.args or {}
    given = [name for name in _given_to(tool_class) if name not in args]
    try:
        inspect.signature(tool_class).bind(**args, **dict.fromkeys(given))
    except TypeError as error:
        raise UserError(f"{subject}, which does not fit its args: {error}.") from None
    methods = {name: each for name, each in inspect.getmembers(tool_class, inspect.isfunction) if name[0] != "_"}
    awaits = any(map(usercode.is_async, methods.values()))
    has_close = methods.pop("close", None) is not None
    typed = {name: _TypedFunction(each, f"{subject} with the method {name}") for name, each in methods.items()}
    if not typed:
        raise UserError(f"{subject}, a class with no public method. Give it one for each tool.")
    by_tool = {each.schema["name"]: name for name, each in typed.items()}
    needs_container = "container" in given or any("container" in each.given for each in typed.values())
    instances: dict[str, Any] = {}

    def call(name: str | None, arguments: dict[str, Any], context: ToolContext) -> Any:
        if not name:
            return Description([each.schema for each in typed.values()], True, needs_container)
        if name == OPEN:
            instances[context.key] = tool_class(**args, **_from_context(given, context))
            return None
        if name == CLOSE:
            instance = instances.pop(context.key, None)
            return instance.close() if has_close and instance is not None else None
        method = by_tool[name]
        return getattr(instances[context.key], method)(**typed[method].values(arguments, context))

    return usercode.followed_by(call, functools.partial(_as_output, spec), awaits)


def _as_output(spec: "Tool", result: Any, name: str | None, *_: Any) -> Any:
    if not name:
        return result
    return clipped_parts(as_parts(result), spec)


def _given_to(function: Callable[..., Any]) -> list[str]:
    """The parameters that we fill, and not the model. A `container` of another type than ours is the model's."""
    parameters = inspect.signature(function).parameters
    given = ["row"] if "row" in parameters else []
    declared = parameters["container"].annotation if "container" in parameters else None
    is_ours = declared in (inspect.Parameter.empty, Container, "Container", "rljob.Container")
    return [*given, "container"] if is_ours else given


def _from_context(names: list[str], context: ToolContext) -> dict[str, Any]:
    return {name: context.row if name == "row" else context.container for name in names}


class _TypedFunction:
    """A function or a method as a tool: its schema, and the check of a call's arguments."""

    def __init__(self, function: Any, subject: str) -> None:
        if not inspect.isroutine(function):
            raise UserError(f"{subject}, which is not a function.")
        self.given = _given_to(function)
        self.schema, self._model = _described(function, subject, hidden=["self", *self.given])

    def values(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """What to call it with. Raises UserError for the model."""
        import pydantic

        try:
            checked = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            wrong = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise UserError(f"wrong arguments. {wrong}") from None
        values = {self._model.model_fields[key].alias: getattr(checked, key) for key in checked.model_fields_set}
        return values | _from_context(self.given, context)


def _serve_verl(tool_class: type, spec: "Tool", subject: str) -> Callable[..., Any]:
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

    async def call(name: str | None, arguments: dict[str, Any], context: ToolContext) -> Any:
        if not name:
            return Description([described])
        by_tool = (context.row.get("extra_info") or {}).get("tools_kwargs") or {}
        instance, _ = await tool.create(create_kwargs=(by_tool.get(name) or {}).get("create_kwargs") or {})
        try:
            response, *_ = await tool.execute(instance, arguments)
        finally:
            await tool.release(instance)
        if getattr(response, "video", None):
            raise UserError("the tool returned a video, but only text and images can be shown")
        text = response if isinstance(response, str) else response.text or ""
        images = getattr(response, "image", None)
        return clipped_parts(as_parts([*images, text] if images else text), spec)

    return call


def _described(function: Any, subject: str, hidden: list[str]) -> tuple[dict[str, Any], Any]:
    """A function's schema as a tool, and a pydantic model of its arguments."""
    import docstring_parser
    import pydantic

    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    description = getattr(function, "tool_description", None) or (docstring.description or "").strip()
    if not description:
        raise UserError(f"{subject}, which has no docstring. Add one that tells the model what the tool does.")
    meanings = {parameter.arg_name: parameter.description for parameter in docstring.params}
    types = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in hidden:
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
