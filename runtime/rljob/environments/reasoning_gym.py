"""A dataset of reasoning-gym as an environment. Some of its scorers `eval` the answer, so all run in the sandbox."""

import asyncio
import functools
import json
import pickle
import secrets
from typing import Any, Literal

from rljob.core import reasoning
from rljob.errors import UserError
from rljob.sandbox import Program, Sandbox

try:
    import reasoning_gym
    from reasoning_gym.utils import extract_answer
except ModuleNotFoundError as error:
    raise UserError(f"{error}. Install rljob[reasoning-gym].") from None

_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_SECONDS = 20  # of CPU time, for the scorer's imports and one answer

# Its packages import all of its datasets, which takes seconds. Empty stand-ins let only the needed module load.
_SCORER = """
import importlib.util, pickle, pkgutil, sys, types

def main():
    mark, pickled = sys.stdin.read().split()
    (home,) = importlib.util.find_spec("reasoning_gym").submodule_search_locations
    for name in ["", *(each.name for each in pkgutil.iter_modules([home]) if each.ispkg)]:
        if name not in ("coaching", "data"):
            package = types.ModuleType(f"reasoning_gym.{name}".rstrip("."))
            package.__path__ = [f"{home}/{name}"]
            sys.modules[package.__name__] = package
    import reasoning_gym.coaching  # before the factory, with which it is in a cycle
    kind, config, entry, answer = pickle.loads(bytes.fromhex(pickled))
    dataset = kind(config)
    print(mark, "ready")
    print(f"\\n{mark} {float(dataset.score_answer(answer, entry))}")

main()
"""


class ReasoningGym:
    """Asks the question that the row's `seed` generates, and scores the one reply with the dataset's own scorer."""

    def __init__(
        self, dataset: str, config: dict[str, Any] | None = None, *, sandbox: Literal["auto", "none"] = "auto"
    ) -> None:
        self._name = dataset
        self._config = json.dumps(config or {})
        self._sandbox = _sandbox(sandbox)
        try:
            _dataset(dataset, self._config, 0)
        except (ValueError, TypeError, AssertionError) as error:
            raise UserError(f"reasoning-gym refuses dataset {dataset!r} with this config: {error}.") from None

    async def reset(self, row: dict[str, Any]) -> str:
        if "seed" not in row:
            raise UserError(f"the row needs a column `seed`, and has {', '.join(row)}.")
        self._dataset, self._entry = await asyncio.to_thread(_problem, self._name, self._config, int(row["seed"]))
        return f"{self._entry['question'].strip()}\n\n{_INSTRUCTION}"

    async def step(self, text: str) -> tuple[None, float, bool]:
        answer = extract_answer(reasoning.after_reasoning(text))
        return None, await self._score(answer) if answer else 0.0, True

    async def _score(self, answer: str) -> float:
        """0 if the answer makes the scorer fail, hang or exit. A scorer that does not start is a failure."""
        mark = secrets.token_hex(16)  # so that what an evaluated answer prints is not taken for its score
        order = pickle.dumps((type(self._dataset), self._dataset.config, self._entry, answer))
        result = await self._sandbox.run(
            Program(_SCORER, stdin=f"{mark} {order.hex()}", seconds=_SECONDS, show_last=True)
        )
        told = [line.split()[1] for line in result.output.splitlines() if line.startswith(f"{mark} ")]
        if not told:
            raise UserError(f"the scorer of {self._name} did not start in the sandbox: {result.error}")
        return float(told[1]) if len(told) == 2 else 0.0


@functools.cache
def _sandbox(mode: Literal["auto", "none"]) -> Sandbox:
    """One for all episodes, since it bounds how many programs run at a time."""
    return Sandbox(mode)


@functools.lru_cache(maxsize=256)
def _dataset(name: str, config: str, seed: int) -> Any:
    return reasoning_gym.create_dataset(name, **json.loads(config), seed=seed, size=1)


@functools.lru_cache(maxsize=256)
def _problem(name: str, config: str, seed: int) -> tuple[Any, dict[str, Any]]:
    """The dataset, and its entry. Each episode of a group asks for the same."""
    dataset = _dataset(name, config, seed)
    return dataset, dataset[0]
