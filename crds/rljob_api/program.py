"""`spec.agent.program`: an outside agent, which drives its episodes itself."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rljob_api.pods import Quantity, check_memory_limit
from rljob_api.section import Section, is_unset, rule


class Program(Section):
    """Your own agent. It drives each episode, and calls the policy through an OpenAI and Anthropic endpoint."""

    function: str | None = Field(None, min_length=1)
    """`module:function`: `run(row, base_url, api_key)`, sync or async. It returns what a reward may return, or None to
    leave the scoring to `rewards`."""
    command: list[str] | None = Field(None, min_length=1, max_length=64)
    """A program and its arguments. It gets the row as JSON on its standard input, and the endpoint in
    `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. If its last line of output is
    JSON with a `reward`, that is its reward."""
    in_container: bool | None = Field(None, exclude_if=is_unset)
    """Runs the command inside the episode's container, whose image needs `python3` for the tunnel to the endpoint."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Settings that the function receives, each under its name."""
    timeout_seconds: float = Field(1200, gt=0)
    """The longest that one run may take, not counting time in the queue. A longer run is killed, and has failed."""
    concurrency: int | None = Field(None, ge=1)
    """The most runs at a time in each producer. If left out, 64 for a command, 256 for a sync function and 1,024 for
    an async one."""
    memory_limit: Quantity = "4Gi"
    """The memory that each of its processes may take, beyond what importing the function took."""

    _check_memory_limit = field_validator("memory_limit")(check_memory_limit)

    @rule(
        "set function or command, not both",
        cel="has(self.function) != has(self.command)",
        broken_by={"function": "agent:run", "command": ["agent"]},
    )
    def is_one_kind(self) -> bool:
        return (self.function is None) != (self.command is None)

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        if self.args and self.command:
            raise ValueError("args are for a function. Write a command's arguments in `command`.")
        if self.in_container and not self.command:
            raise ValueError("inContainer is for a command. A function reaches the container by that parameter.")
        return self
