"""The far side of `agent.program`: what calls the user's function, or runs their command, in a pool's process."""

import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rljob import usercode
from rljob.containers.handle import Container
from rljob.errors import UserError
from rljob.processes.command import LONGEST_LINE, last_line_of
from rljob.rewards.functions import RewardResult, as_result

# What agent libraries would otherwise send home, or fetch from there. The user's own values stand.
_NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",  # it uploads every conversation, with the key
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",  # mini-swe-agent stops at a model whose price it does not know
}
_MEANT_AS_A_REWARD = re.compile(rb"""\s*\{(.*["']reward["']\s*:|.{%d})""" % (LONGEST_LINE // 2), re.DOTALL)


@dataclass(frozen=True)
class Assignment:
    """What one run of a program is given."""

    row: dict[str, Any]
    base_url: str
    api_key: str
    variables: dict[str, str]  # the same for a command, under the names that clients read
    container: Container | None


def serve_function(reference: str, args: dict[str, Any], field: str, has_container: bool) -> Callable[..., Any]:
    """A function from an `Assignment` to the program's `RewardResult`. It is async if the user's is."""
    _set_variables()
    function = usercode.load(reference, f"{field}.function")
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{field}.function is {reference!r}, which is not a function.")
    signature = inspect.signature(function)
    takes_container = has_container and "container" in signature.parameters.keys() - args.keys()

    def settings(container: Container | None) -> dict[str, Any]:
        return args | {"container": container} if takes_container else args

    try:
        signature.bind("row", "base_url", "api_key", **settings(None))
    except TypeError as error:
        raise UserError(
            f"{field}.function is {reference!r}, which cannot be called as run(row, base_url, api_key) with "
            f"{field}.args: {error}."
        ) from None

    def call(given: Assignment) -> Any:
        return function(given.row, given.base_url, given.api_key, **settings(given.container))

    return usercode.followed_by(call, lambda returned, _: as_result(returned), usercode.is_async(function))


def serve_command(command: list[str], field: str) -> Callable[..., Any]:
    """Likewise, for a command."""
    _set_variables()
    os.environ.pop("ANTHROPIC_AUTH_TOKEN", None)  # clients would send it in place of the episode's key
    try:
        located = usercode.located(command)
    except UserError as error:
        raise UserError(f"{field}.command: {error}") from None
    home = os.path.dirname(located[0])
    if located[0] != sys.executable and os.path.isfile(os.path.join(home, os.pardir, "pyvenv.cfg")):
        os.environ["VIRTUAL_ENV"] = os.path.dirname(home)
        os.environ["PATH"] = os.pathsep.join([home, os.environ.get("PATH", os.defpath)])

    def call(given: Assignment) -> RewardResult:
        variables = given.variables | (given.container.env if given.container else {})
        return _reward_in(last_line_of(located, _as_line(given.row), os.environ | variables))

    return call


def serve_in_container(command: list[str]) -> Callable[..., Any]:
    """Likewise, for a command that runs in the episode's container."""

    async def call(given: Assignment) -> RewardResult:
        assert given.container
        result = await given.container.exec_async(
            shlex.join(command),
            stdin=_as_line(given.row),
            env=_NO_CALLS_HOME | given.variables,
            timeout_seconds=None,  # the pool has the limit
            forward_port=urlsplit(given.base_url).port,
        )
        sys.stderr.buffer.write(result.stdout_bytes + result.stderr_bytes)
        if result.exit_code:
            said = " ".join((result.stderr.strip() or result.stdout).split()[-60:])
            raise UserError(f"{result.stopped or f'it ended with exit code {result.exit_code}'}: {said}")
        return _reward_in(result.stdout_bytes.strip().rpartition(b"\n")[2])

    return call


def _as_line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, default=_as_json).encode() + b"\n"


def _set_variables() -> None:
    for name, value in _NO_CALLS_HOME.items():
        os.environ.setdefault(name, value)
    # A proxy cannot reach the endpoint, and must not see the key.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [direct, "127.0.0.1"]))


def _as_json(value: Any) -> Any:
    """An array as a list, and any other value that JSON lacks, such as a date, as its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _reward_in(line: bytes) -> RewardResult:
    try:
        printed = json.loads(line)
    except ValueError:
        if _MEANT_AS_A_REWARD.match(line):
            raise UserError(
                f"its last line is {line[:100]!r}, which is not JSON of at most {LONGEST_LINE:,} bytes. "
                "Print json.dumps({'reward': ...})."
            ) from None
        printed = None
    return as_result(printed if isinstance(printed, dict) and "reward" in printed else None)
