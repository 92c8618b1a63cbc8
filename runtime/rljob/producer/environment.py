"""Users' environments. `serve` runs in a pool's process, and `EnvironmentClient` is its other end."""

import contextlib
import inspect
import math
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from rljob import usercode
from rljob.errors import GroupFailed, UserError
from rljob.processes.pool import CallFailed, Pool, Process
from rljob.producer.parts import as_parts, is_image

Observation = str | list[dict[str, Any]] | None

MAX_OBSERVATION_CHARACTERS = 1_000_000
_METHODS = ("reset", "step", "close")


class Environment:
    """Serves one episode. Any of the methods may be async."""

    def reset(self, row: dict[str, Any]) -> Observation:
        """The opening messages, or the user's message as text. None keeps the row's own prompt.

        With a second parameter `container`, it is also given the episode's container.
        """
        return None

    def step(self, text: str) -> Observation | tuple[Observation, float, bool]:
        """Answers a turn with an observation, or with `(observation, reward, done)`.

        An observation is messages, or text that continues the model's own message. None ends the episode.
        A Pillow image, alone or in a list with texts, is a message's content, or by itself the user's message.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Called at the end, unless a call that was cut short took its process with it."""


class StepResult(NamedTuple):
    """An environment's answer, in full."""

    observation: Observation
    reward: float
    done: bool


def load(reference: str, args: dict[str, Any], field: str) -> Any:
    """The user's class. Raises UserError unless it is an environment that takes these arguments."""
    subject = f"{field}.class is {reference!r}"
    found = usercode.load(reference, f"{field}.class")
    if not inspect.isclass(found) or getattr(found, "step", Environment.step) is Environment.step:
        raise UserError(f"{subject}, but should be a class with a method step(self, text).")
    try:
        inspect.signature(found).bind(**args)
    except TypeError as error:
        raise UserError(f"{subject}, which does not fit {field}.args: {error}.") from None
    return found


def takes_container(environment: type) -> bool:
    return hasattr(environment, "reset") and "container" in inspect.signature(environment.reset).parameters


def serve(reference: str, args: dict[str, Any], field: str) -> Callable[..., Any]:
    """The handler of calls: a function of an episode's key, a method's name and its arguments."""
    make = load(reference, args, field)
    gives_container = takes_container(make)
    instances: dict[str, Any] = {}

    def call(key: str, method: str, *arguments: Any) -> Any:
        if method == "reset":
            instances[key] = make(**args)
            row, container = arguments
            if gives_container:
                return instances[key].reset(row, container=container)
            arguments = (row,)
        instance = instances.pop(key, None) if method == "close" else instances[key]
        return getattr(instance, method)(*arguments) if hasattr(instance, method) else None

    awaits = any(usercode.is_async(getattr(make, method)) for method in _METHODS if hasattr(make, method))
    return usercode.followed_by(call, _as_step, awaits)


def _as_step(result: Any, key: str, method: str, *arguments: Any) -> StepResult:
    if method == "close":
        result = None
    is_full = isinstance(result, tuple) and len(result) == 3
    observation, reward, done = result if is_full else (result, 0, False)
    if _has_images(observation):
        observation = {"role": "user", "content": observation}
    if isinstance(observation, dict):
        observation = [observation]
    if isinstance(observation, list) and all(map(_is_message, observation)):
        contents = [as_parts(message["content"]) for message in observation]
        size = sum(len(part) for parts in contents for part in parts if isinstance(part, str))
        observation = [
            message | {"content": parts} if _has_images(message["content"]) else message
            for message, parts in zip(observation, contents, strict=True)
        ]
    elif observation is None or isinstance(observation, str):
        size = len(observation or "")
    else:
        raise UserError(
            f"it returned {result!r:.100}. Return text, images, messages with a role and content, None, "
            "or from step (observation, reward, done)."
        )
    if size > MAX_OBSERVATION_CHARACTERS:
        raise UserError(f"its observation is over the limit of {MAX_OBSERVATION_CHARACTERS:,} characters. Shorten it.")
    reward = float(reward or 0)
    if not math.isfinite(reward):
        raise UserError(f"its reward is {reward}, but must be a finite number.")
    return StepResult(observation, reward, bool(done))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str) or _has_images(value.get("content"))


def _has_images(content: Any) -> bool:
    return any(map(is_image, content)) if isinstance(content, list) else is_image(content)


class EnvironmentClient:
    """Calls the instance that serves one episode, in its process."""

    def __init__(self, process: Process, seconds: float) -> None:
        self._process = process
        self._seconds = seconds
        self._key = uuid.uuid4().hex

    async def call(self, method: str, *arguments: Any) -> StepResult:
        try:
            return await self._process.call(self._key, method, *arguments, timeout=self._seconds)
        except CallFailed as error:
            raise GroupFailed(f"the environment's {method} failed: {error}") from None


@contextlib.asynccontextmanager
async def open_environment(pool: Pool, seconds: float) -> AsyncIterator[EnvironmentClient]:
    """An episode's environment, which is closed after the block. `seconds` is the limit for each call."""
    try:
        async with pool.process() as process:
            client = EnvironmentClient(process, seconds)
            try:
                yield client
            except BaseException:
                with contextlib.suppress(GroupFailed):  # the first error is the one to report
                    await client.call("close")
                raise
            if process.alive:
                await client.call("close")
    except CallFailed as error:
        raise GroupFailed(f"the environment did not start: {error}") from None
