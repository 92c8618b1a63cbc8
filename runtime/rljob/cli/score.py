"""`rljob score`."""

import asyncio
import functools
import itertools
import json
import logging
import os
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rljob import usercode
from rljob.core import reasoning
from rljob.core.episode import CUT_OFF
from rljob.data.prompts import RowShape, look_up
from rljob.data.sources import read_rows
from rljob.errors import GroupFailed, UserError
from rljob.models.chat import Chat
from rljob.models.reward_model import RewardModel, resolve_reward_models
from rljob.models.vision_checks import check_vision
from rljob.redaction import remember_secrets
from rljob.rewards.checks import check_rewards, reads_tokens
from rljob.rewards.functions import RewardResult
from rljob.rewards.scorer import ENVIRONMENT_PART, PROGRAM_PART, Scorer, Scoring
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from rljob_api.data import Source
from rljob_api.job import Spec
from rljob_api.manifest import load_job

log = logging.getLogger(__name__)

_AT_A_TIME = 256
_LOGGED = ("completion", "messages", "reward", "reward_parts", "reward_notes", "stop_reason", "rljob")


class _Completion(NamedTuple):
    """One line of the file, as the scorer takes it."""

    place: str
    source: str
    inputs: dict[str, Any]
    from_environment: float | None
    from_program: RewardResult | None

    @property
    def group(self) -> tuple[Any, ...]:
        """What is the same for all lines of a group."""
        inputs = self.inputs
        return self.source, inputs["step"], inputs["messages"][: -len(inputs["replies"])], inputs["answer"]


def score_rows(manifest: Path, rows: Path, overrides: Sequence[str]) -> None:
    spec = load_job(manifest, overrides).spec
    remember_secrets(spec.model_dump())
    usercode.install(spec.code, os.path.dirname(os.path.abspath(manifest)))
    check_rewards(spec)
    spec = resolve_reward_models(spec)
    completions = list(_completions(spec, rows))  # all are checked before any is printed
    results = asyncio.run(_print_scores(spec, completions))
    if failed := [(found, line) for found, line in zip(completions, results, strict=True) if "error" in line]:
        first = f"{failed[0][0].place}: {failed[0][1]['error']}"
        raise UserError(f"{len(failed):,} of {len(results):,} rows could not be scored. The first is {first}")
    mean = f", with a mean reward of {statistics.fmean(line['reward'] for line in results):.4g}" if results else ""
    print(f"Scored {len(results):,} row{'s' * (len(results) != 1)}{mean}.", file=sys.stderr)


def _completions(spec: Spec, path: Path) -> Iterator[_Completion]:
    sources = zip(spec.data.source_names, spec.data.train_sources + spec.data.eval, strict=True)
    shapes: dict[str, RowShape] = {}
    for name, source in sources:
        shapes.setdefault(name, RowShape(spec, source, "the source", name, needs_prompt=False))
    chat = Chat(check_vision(spec).model) if reads_tokens(spec) else None
    opened = functools.cache(functools.partial(_opened_reasoning, spec))
    file = Source.model_construct(path=os.path.abspath(path))
    for place, number, row in read_rows(file, "ROWS", {"completion"}, []):
        try:
            yield _completion(f"{place} {number}", row, shapes, chat, opened)
        except UserError as error:
            raise UserError(f"{place} {number}: {error}") from None


def _opened_reasoning(spec: Spec) -> str:
    """The tag with which the chat template opens the model's reasoning, if it does. In a run, completions have it."""
    try:
        chat = Chat(check_vision(spec).model)
    except UserError as error:
        log.warning("Scoring as if the chat template opened no reasoning, since it cannot be read: %s", error)
        return ""
    return reasoning.OPEN if chat.opened_reasoning(chat.prompt_tokens([{"role": "user", "content": "?"}])) else ""


def _completion(
    place: str, line: dict[str, Any], shapes: dict[str, RowShape], chat: Chat | None, opened: Callable[[], str]
) -> _Completion:
    """Reads one line. One from `episodes/` names its source, and its row has been through the transform already."""
    text = look_up(line, "completion")
    if not isinstance(text, str):
        raise UserError("there is no text in `completion`. Add what the model wrote.")
    for each in reasoning.OTHER_FORMATS:
        text = each.respelt(text) if each.open in text else text
    # A whole completion with no tags is taken for a result alone, as people write one to try a reward.
    if reasoning.OPEN not in text and (reasoning.CLOSE in text or line.get("stop_reason") in CUT_OFF):
        text = opened() + text
    logged = line["rljob"] if isinstance(line.get("rljob"), dict) else {}
    source = str(logged.get("source") or next(iter(shapes)))
    if source not in shapes:
        raise UserError(f"rljob.source is {source!r}, but the job's sources are {', '.join(shapes)}.")
    shape = shapes[source]
    columns = logged["columns"] if isinstance(logged.get("columns"), dict) else {}
    if "step" in logged:
        added = (*_LOGGED, "branches") if "branches" in logged else _LOGGED
        row = {name: value for name, value in line.items() if name not in added} | columns
    elif "completion" in shape.columns and "completion" not in columns and shape.transformed(line) is line:
        raise UserError("the job reads a column `completion` of its own. Give that as rljob.columns.completion.")
    else:
        row = shape.transformed(line | columns) or line | columns
    messages = line.get("messages")
    if not (isinstance(messages, list) and messages and look_up(line, "messages.-1.role") == "assistant"):
        messages = [*shape.messages(row), {"role": "assistant", "content": text}]
    asked = min(len(shape.messages(row)), len(messages) - 1)
    first = next(index for index in range(asked, len(messages)) if look_up(messages[index], "role") == "assistant")
    inputs = {
        "completion": text,
        "replies": messages[first:] if first < len(messages) - 1 else [{"role": "assistant", "content": text}],
        "step": max(0, logged["step"] - 1) if isinstance(logged.get("step"), int) else 0,
        "row": row,
        "answer": shape.answer(row),
        "messages": messages,
        "tokens": chat.encode(text) if chat else [],
        "stop_reason": line.get("stop_reason") or "end",
    }
    # Neither an environment nor a program can be asked again.
    from_program = RewardResult(_logged_part(line, PROGRAM_PART)) if shape.agent.program else None
    return _Completion(place, source, inputs, _logged_part(line, ENVIRONMENT_PART), from_program)


def _logged_part(line: dict[str, Any], name: str) -> float | None:
    part = look_up(line, f"reward_parts.{name}")
    return part if isinstance(part, int | float) else None


def _reward_models(spec: Spec) -> dict[int, RewardModel]:
    """The reward models by their reward's index. All run in this process, even those that have a role."""
    if not any(reward.model for reward in spec.rewards):
        return {}
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return {index: RewardModel(reward, device) for index, reward in enumerate(spec.rewards) if reward.model}


async def _print_scores(spec: Spec, completions: list[_Completion]) -> list[dict[str, Any]]:
    models = _reward_models(spec)
    scorer = Scorer(spec, Sandbox(spec.sandbox), Stats(), {index: model.score for index, model in models.items()})

    waiting = deque(list(group) for _, group in itertools.groupby(completions, lambda each: each.group))
    running: deque[asyncio.Task[list[dict[str, Any]]]] = deque()
    places = asyncio.Semaphore(_AT_A_TIME)
    results = []
    try:
        while waiting or running:
            while waiting and len(running) < _AT_A_TIME:
                running.append(asyncio.create_task(_score_group(scorer, waiting.popleft(), places)))
            for result in await running.popleft():
                results.append(result)
                print(json.dumps(result), flush=True)
    finally:
        await asyncio.gather(scorer.close(), *(model.close() for model in models.values()))
    return results


async def _score_group(scorer: Scorer, group: list[_Completion], places: asyncio.Semaphore) -> list[dict[str, Any]]:
    """A line to print for each. One that fails alone leaves the others to be scored."""

    async def begin(completion: _Completion) -> Scoring | GroupFailed:
        try:
            async with places:
                return await scorer.begin(
                    completion.source, completion.inputs, completion.from_environment, completion.from_program
                )
        except GroupFailed as error:
            return error

    def line(scoring: Scoring | GroupFailed) -> dict[str, Any]:
        try:
            if isinstance(scoring, GroupFailed):
                raise scoring
            score = scorer.weigh(scoring)
        except GroupFailed as error:
            return {"reward": None, "error": str(error)}
        notes = {"reward_notes": score.notes} if score.notes else {}
        return {"reward": score.reward, "reward_parts": score.parts, **notes}

    begun = await asyncio.gather(*map(begin, group))
    try:
        if scorings := [each for each in begun if isinstance(each, Scoring)]:
            await scorer.compare(scorings)
    except GroupFailed as error:
        return [line(error) for _ in group]
    return [line(each) for each in begun]
