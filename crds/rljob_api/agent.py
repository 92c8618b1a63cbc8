"""`spec.agent`: tools, environments and programs."""

from typing import Any, Literal, Self

from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer, model_validator

from rljob_api.container import AgentContainer
from rljob_api.program import Program
from rljob_api.section import Section, is_unset, rule

Truncation = Literal["left", "middle", "right"]  # the part that is cut away


class Mcp(Section):
    """A Model Context Protocol (MCP) server."""

    command: list[str] | None = Field(None, min_length=1, max_length=64)
    """The program and arguments of a server that each producer starts and talks to over stdio."""
    url: str | None = Field(None, max_length=2048, pattern=r"^https?://")
    """The address of a server that speaks streamable HTTP."""
    headers: dict[str, str] = Field(default_factory=dict, max_length=32)
    """HTTP headers, in which `${NAME}` stands for an environment variable."""
    tools: list[str] | None = Field(None, min_length=1, max_length=128)
    """The server's tools that the model is offered. All if left out."""
    per_episode: bool | None = Field(None, exclude_if=is_unset)
    """Gives each episode a server, or over HTTP a session, of its own, which can hold its state."""

    @rule(
        "set command or url, not both",
        cel="has(self.command) != has(self.url)",
        broken_by={"command": ["server"], "url": "http://tools/mcp"},
    )
    def has_one_address(self) -> bool:
        return (self.command is None) != (self.url is None)


class Tool(Section):
    """Something that the model may call."""

    builtin: Literal["python", "bash", "files"] | None = None
    """`python` runs the model's code in the sandbox. `bash` runs its commands in the episode's container, and `files`
    reads, writes and edits files there."""
    function: str | None = None
    """`module:function`: a typed function with a docstring, sync or async. Or `module:Class`: each episode gets an
    instance, whose public methods are tools. A tool of verl's is such a class too."""
    args: dict[str, Any] | None = Field(None, exclude_if=is_unset)
    """What a class is made with, such as verl's `config` and `tool_schema`."""
    mcp: Mcp | None = None
    timeout_seconds: float | None = Field(None, gt=0)
    """The longest that one call may take. If left out, 5 of CPU time for `python` and 60 for others."""
    max_output_characters: int = Field(4000, ge=1, le=1_000_000)
    """Longer output is truncated, and the model is told so."""
    truncation: Truncation | None = Field(None, exclude_if=is_unset)
    """Which part of a longer output is cut away. `right`, its end, if left out."""
    concurrency: int | None = Field(None, ge=1)
    """The most calls at a time in each producer. If left out, 256 for a sync function and 1,024 for others."""

    @rule(
        "set exactly one of builtin, function and mcp",
        cel="(has(self.builtin) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.mcp) ? 1 : 0) == 1",
        broken_by={"builtin": "python", "function": "tools:search"},
    )
    def is_one_kind(self) -> bool:
        return [self.builtin, self.function, self.mcp].count(None) == 2

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        if self.args is not None and not self.function:
            raise ValueError("args are for a class that `function` names. Remove them.")
        return self


class Environment(Section):
    """A class that answers each of the model's turns that calls no tool. Each episode gets an instance."""

    class_: str = Field(alias="class")
    """`module:Class`, with the methods `reset(row)`, `step(text)` and `close()`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the class."""
    timeout_seconds: float = Field(60, gt=0)
    """The longest that one call of a method may take. A longer call fails its episode."""
    concurrency: int | None = Field(None, ge=1, exclude_if=is_unset)
    """The most episodes at a time in each producer. If left out, 256 for a sync class and 1,024 for an async one."""

    @property
    def is_built_in(self) -> bool:
        return self.class_.startswith("rljob.environments.")

    @property
    def uses_sandbox(self) -> bool:
        """Whether it evaluates what the model wrote. It then gets `spec.sandbox` as an argument."""
        return self.class_ == "rljob.environments.reasoning_gym:ReasoningGym"


def _default_turns(program: Program | None) -> int:
    return 256 if program else 8


class Agent(Section):
    """Multi-turn rollouts: the tools and the environment that answer the model between its turns, or a program."""

    tools: list[Tool] = Field(default_factory=list, max_length=32)
    """Tools for function calling: what the model may call."""
    environment: Environment | None = None
    program: Program | None = Field(None, exclude_if=is_unset)
    container: AgentContainer | None = Field(None, exclude_if=is_unset)
    max_turns: int = Field(default_factory=lambda fields: _default_turns(fields.get("program")), ge=1)
    """The most turns of the model in an episode. If left out it is 8, or 256 calls of a program."""
    max_response_tokens: int | None = Field(None, ge=1, exclude_if=is_unset)
    """The multi-turn response length: the most tokens after the prompt, in all turns and observations together."""
    max_calls_per_turn: int | None = Field(None, ge=1, le=16, exclude_if=is_unset)
    """Runs only this many of a turn's tool calls, from the first. The others get no answer."""
    timeout_seconds: float | None = Field(None, gt=0)
    """Ends an episode after this long, though never during its first turn. It is then scored as it stands."""
    response_template: dict[str, Any] | None = None
    """A transformers response template that finds tool calls, for a model whose format is not recognised."""

    @model_validator(mode="after")
    def _check_program(self) -> Self:
        if self.program and (self.tools or self.environment or self.max_calls_per_turn):
            raise ValueError("a program answers the model itself. Remove tools, environment and maxCallsPerTurn.")
        if self.program and self.program.in_container and not self.container:
            raise ValueError("program.inContainer needs a container. Set container.")
        return self

    @model_serializer(mode="wrap")
    def _without_default_turns(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """pydantic's `exclude_defaults` does not know a default that depends on other fields. Digests rely on it."""
        fields = dump(self)
        if info.exclude_defaults and self.max_turns == _default_turns(self.program):
            fields.pop("maxTurns", None)
        return fields

    @property
    def is_self_contained(self) -> bool:
        """Whether it can open and score its episodes, and so needs no prompts and no rewards."""
        return bool(self.environment or self.program)

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools or self.container) or self.is_self_contained
