"""The `harbor` reward: a Harbor task's own tests, in the episode's container."""

from collections.abc import Mapping
from typing import Any

from rljob import usercode
from rljob.containers.handle import Container, ContainerFailed
from rljob.containers.harbor import HarborTask, task_in
from rljob.errors import UserError


def task_and_env(row: dict[str, Any], env: Mapping[str, str], field: str) -> tuple[HarborTask, dict[str, str]]:
    """The row's task, and the variables of its tests. Raises UserError."""
    task = task_in(row)
    if not task:
        raise UserError(f"{field} is of type harbor, but the row is no Harbor task. Name a folder of tasks as data.")
    given = {name: usercode.with_environment(value, f"{field}.args.env.{name}") for name, value in env.items()}
    return task, task.variables(task.config.verifier.env, given, f"{field}.args.env")


async def score(
    container: Container | None,
    row: dict[str, Any],
    seconds: float | None,
    field: str,
    key: str | None,
    env: Mapping[str, str],
) -> dict[str, Any]:
    """What the tests wrote, with the end of their output. Raises ValueError if that is no reward."""
    if not container:
        raise ValueError("it needs an episode's container. Try tasks with `rljob verify`")
    try:
        task, variables = task_and_env(row, env, field)
        rewards, output = await task.verify(container, variables, seconds or task.config.verifier.timeout_sec)
    except (ContainerFailed, OSError, UserError) as error:
        raise ValueError(str(error)) from None
    key = key or (next(iter(rewards)) if len(rewards) == 1 else "reward")
    if key not in rewards:
        names = ", ".join(rewards) or "nothing"
        raise ValueError(f"the tests of {task.name} give {names}, but no {key!r}. Name one in {field}.args.key")
    return {"output": output} | rewards | {"reward": rewards[key]}
