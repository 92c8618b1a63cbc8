"""`rljob verify`: shows that each Harbor task's tests tell its reference solution from none."""

import asyncio
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rljob import usercode
from rljob.containers.episode import Containers
from rljob.containers.handle import ContainerFailed
from rljob.containers.harbor import HarborTask
from rljob.data import Row
from rljob.data.listing import listed
from rljob.data.prompts import RowShape
from rljob.data.sources import read_rows
from rljob.errors import UserError
from rljob.redaction import redact, remember_secrets
from rljob.rewards import harbor
from rljob.rewards.settings import arguments_of
from rljob_api.job import Spec
from rljob_api.manifest import load_job
from rljob_api.rewards import Reward


def verify_tasks(manifest: Path, overrides: Sequence[str], limit: int | None) -> None:
    """Prints a line for each task. Raises UserError unless every solution scores at least 1, and doing nothing less."""
    spec = load_job(manifest, overrides).spec
    remember_secrets(spec.model_dump())
    usercode.install(spec.code, str(manifest.absolute().parent))
    lines = asyncio.run(_verify_all(spec, limit))
    if not lines:
        raise UserError("No source has both an agent.container and a reward of type harbor. Add them.")
    if unsound := [line["task"] for line in lines if not line["sound"]]:
        raise UserError(
            f"{len(unsound):,} of {len(lines):,} tasks fail, reward doing nothing, or do not reward their solution: "
            f"{listed(unsound)}. Mend them, or leave them out with data.transform."
        )
    unsolved = sum("solution" not in line for line in lines)
    print(f"{len(lines):,} of {len(lines):,} tasks are sound. {unsolved:,} have no solution to try.", file=sys.stderr)


async def _verify_all(spec: Spec, limit: int | None) -> list[dict[str, Any]]:
    lines: list[dict[str, Any]] = []
    fields = spec.data.agent_fields(spec.agent)
    for name, agent in spec.data.agents(spec.agent).items():
        scoring = (index for index, each in enumerate(spec.rewards) if each.type == "harbor" and each.applies_to(name))
        index = next(scoring, None)
        if index is None or not agent.container:
            continue
        containers = Containers(agent.container, f"{fields[name]}.container")
        rows = itertools.islice(_rows(spec, name), limit)
        try:
            lines += await asyncio.gather(
                *(_verify(containers, row, spec.rewards[index], f"rewards[{index}]") for row in rows)
            )
        finally:
            await containers.aclose()
    return lines


def _rows(spec: Spec, name: str) -> Iterator[Row]:
    index = spec.data.source_names.index(name)
    train = spec.data.train_sources
    source = (train + spec.data.eval)[index]
    field = f"data.train[{index}]" if index < len(train) else f"data.eval[{index - len(train)}]"
    shape = RowShape(spec, source, field, name)
    for origin, _, row in itertools.islice(read_rows(source, field, shape.columns, []), source.limit):
        if (transformed := shape.transformed(origin.partition | row)) is not None:
            yield transformed


async def _verify(containers: Containers, row: Row, reward: Reward, field: str) -> dict[str, Any]:
    args = arguments_of(reward, field)
    line: dict[str, Any] = {"task": str(row.get("task"))}

    async def attempt(task: HarborTask, solves: bool, stops: bool = True) -> tuple[float, dict[str, str]]:
        """The reward, and what the solution and the tests wrote."""
        async with containers.open(row) as container:
            solving = (await task.solve(container)).stdout[-1000:] if solves else ""
            if stops:
                await container.stop_commands()
            result = await harbor.score(container, row, reward.timeout_seconds, field, **args)
        return result["reward"], {"solution_output": redact(solving), "test_output": redact(str(result["output"]))}

    try:
        task, _ = harbor.task_and_env(row, args["env"], field)
        line["empty"], outputs = await attempt(task, solves=False)
        if task.has_solution:
            line["solution"], outputs = await attempt(task, solves=True)
        line["sound"] = line["empty"] < 1 <= line.get("solution", 1)
        if not line["sound"]:
            line |= outputs
        if line.get("solution", 1) < 1:
            undisturbed, _ = await attempt(task, solves=True, stops=False)
            if undisturbed >= 1:
                line["error"] = "its solution passes if its processes run on. Set agent.container.keepProcesses: true."
    except (ContainerFailed, OSError, UserError, ValueError) as error:
        line |= {"sound": False, "error": redact(str(error))}
    print(json.dumps(line, ensure_ascii=False), flush=True)
    return line
