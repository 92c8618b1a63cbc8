"""The preflight's checks of rewards: their settings, each row's answer, and a trial call of the user's own."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from rljob import usercode
from rljob.core.episode import Prompt
from rljob.errors import GroupFailed, UserError
from rljob.processes.pool import check_import, run_to_end
from rljob.rewards import cases, final_answer, functions, text
from rljob.rewards.scorer import ENVIRONMENT_PART, PROGRAM_PART, Scorer
from rljob.rewards.settings import arguments_of
from rljob.sandbox import Sandbox
from rljob.stats.summary import Stats
from rljob_api.job import Spec
from rljob_api.rewards import Reward, reward_names

_LIST_AS_TEXT = re.compile(r"""\s*\[\s*["']""")
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,(?:\d\d?|\d{4,})\s*")

log = logging.getLogger(__name__)

Encode = Callable[[str], list[int]]


def check_rewards(spec: Spec) -> None:
    """Raises UserError unless every reward imports and can be called, and every source has one."""
    sources = spec.data.source_names
    if spec.needs_sandbox:
        Sandbox(spec.sandbox).check()
    for index, reward in enumerate(spec.rewards):
        field = f"rewards[{index}]"
        if reward.name and [other.name for other in spec.rewards].count(reward.name) > 1:
            raise UserError(f"{field}.name: two rewards are named {reward.name!r}. Give each its own name.")
        if reward.name == ENVIRONMENT_PART:
            raise UserError(f"{field}.name is {reward.name!r}, which names an environment's own reward. Pick another.")
        if unknown := [name for name in reward.sources or [] if name not in sources]:
            raise UserError(f"{field}.sources: no source is named {unknown[0]!r}. They are {', '.join(sources)}.")
        _loaded(reward, field)
        arguments = arguments_of(reward, field)
        if reward.type == "http":
            for name, value in arguments["headers"].items():
                usercode.with_environment(value, f"{field}.args.headers.{name}")
    needing = (
        sources[len(spec.data.train_sources) :] if spec.teacher or spec.is_supervised else sources
    )  # an evaluation always needs one
    for source, agent in spec.data.agents(spec.agent).items():
        if agent.program and PROGRAM_PART in reward_names(spec.rewards):
            raise UserError(f"rewards: one is named {PROGRAM_PART!r}, as a program's own is. Give it another name.")
        if source not in needing or any(reward.applies_to(source) for reward in spec.rewards):
            continue
        if not agent.is_self_contained:
            raise UserError(f"rewards: none scores the source {source!r}. Add it to a reward's `sources`.")
        if agent.program and agent.timeout_seconds:
            raise UserError(
                f"agent.timeoutSeconds is {agent.timeout_seconds:g}, which stops a program before it returns its "
                f"reward, and no other reward scores {source!r}. Add one, or use agent.program.timeoutSeconds."
            )


def reads_tokens(spec: Spec) -> bool:
    """Whether any of the user's functions takes the sampled tokens."""
    loaded = filter(None, (_loaded(reward, f"rewards[{index}]") for index, reward in enumerate(spec.rewards)))
    return any(each.style == "trl" or "tokens" in (*each.positional, *each.named) for each in loaded)


def takes_container(reward: Reward, field: str) -> bool:
    loaded = _loaded(reward, field)
    return reward.type == "harbor" or (loaded is not None and loaded.needs_container)


def _loaded(reward: Reward, field: str) -> functions.RewardFunction | None:
    """The user's function, if there is one. Raises UserError unless it can be called."""
    if not reward.function:
        return None
    check_import(reward.function, f"{field}.function")
    return functions.load(reward.function, reward.args, field)


def answer_check(spec: Spec, source: str) -> Callable[[Any], str | None]:
    """The check of a source's answers for its built-in rewards: it raises UserError, or may return a notice."""
    types = {reward.type for reward in spec.rewards if reward.applies_to(source)}
    is_compared = bool(types & {"math", "exact"})

    def check(answer: Any) -> str | None:
        is_text = isinstance(answer, str)
        try:
            if "code" in types:
                cases.cases_in(answer)
            rights = text.answers(answer) if is_compared and not is_text else [answer]
            if "math" in types:
                for right in rights:
                    final_answer.reference_result(right)
        except ValueError as error:
            raise UserError(f"{error}.") from None
        if is_compared and is_text and _LIST_AS_TEXT.match(answer):
            return (
                "the answer looks like a list, but is text, and so is one answer, brackets and all. "
                "For several right answers, parse it with data.transform, or use JSON Lines."
            )
        if "math" in types and is_text and _DECIMAL_COMMA.fullmatch(answer):
            return (
                f"the answer {answer.strip()!r} may be a decimal or a list of two, so `math` accepts both. "
                "Write a point for a decimal, or a space after a list's comma."
            )
        return None

    return check


def lenient_answer_check(spec: Spec, source: str) -> Callable[[Any], str | None]:
    """`answer_check` with notices for errors, for a run that has begun and whose rows cannot change any more."""
    check = answer_check(spec, source)

    def lenient(answer: Any) -> str | None:
        try:
            return check(answer)
        except UserError as error:
            return f"{error} The run began with such rows, so it goes on, and their prompts will be given up."

    return lenient


def try_rewards(spec: Spec, prompts: Mapping[str, Prompt], encode: Encode, as_producers: bool) -> None:
    """Raises UserError if a function or service fails on every made-up completion. `prompts` has one of each source.

    Built-in rewards are left out, since each row's answer has been checked for them. A failure is only a warning
    where it proves nothing: in a process that lacks what the producers have (not `as_producers`), or for an agent,
    whose rewards may read what only a real episode holds.
    """
    run_to_end(_try_all(spec, prompts, encode, as_producers))


async def _try_all(spec: Spec, prompts: Mapping[str, Prompt], encode: Encode, as_producers: bool) -> None:
    agents = spec.data.agents(spec.agent)
    for index, (name, reward) in enumerate(zip(reward_names(spec.rewards), spec.rewards, strict=True)):
        if reward.type not in ("python", "http") or takes_container(reward, f"rewards[{index}]"):
            continue
        alone = spec.model_copy(update={"rewards": [reward.model_copy(update={"name": name})]})
        scorer = Scorer(alone, Sandbox(spec.sandbox), Stats())
        try:
            for source in filter(reward.applies_to, prompts):
                if not (failure := await _failure(scorer, prompts[source], encode, spec.rollout.samples_per_prompt)):
                    continue
                message = f"rewards[{index}], tried on row {prompts[source].row} of {source}: {failure}"
                lacks_accelerator = spec.engine_pods.gpus and re.search("cuda|nvidia", failure, re.IGNORECASE)
                if as_producers and not (lacks_accelerator or agents[source].is_multi_turn):
                    raise UserError(f"{message}. Mend it, and try it with `rljob score`.")
                log.warning("%s. If it fails on real episodes too, the run will end.", message)
                break
        finally:
            await scorer.close()


async def _failure(scorer: Scorer, prompt: Prompt, encode: Encode, group_size: int) -> str | None:
    """The first error, if every call fails. A reward may well reject a completion that is not in its format."""
    answer = str(prompt.answer[0] if isinstance(prompt.answer, list) and prompt.answer else prompt.answer)[:1000]
    marked = f"<think>\nSo.\n</think>\n<answer>{answer}</answer>\n\\boxed{{{answer}}}\nAnswer: {answer}\n#### {answer}"
    errors = []
    for completion in (f"The answer is {answer}.", answer, marked, "1"):
        reply = {"role": "assistant", "content": completion}
        inputs = {
            "completion": completion,
            "row": prompt.fields,
            "answer": prompt.answer,
            "messages": [*prompt.messages, reply],
            "replies": [reply],
            "step": 0,
            "tokens": encode(completion),
            "stop_reason": "end",
        }
        try:
            scoring = await scorer.begin(prompt.source, inputs)
            await scorer.compare([scoring] * group_size)
        except GroupFailed as error:
            errors.append(str(error).rstrip("."))
            if "timed out" in errors[-1] or "ConnectionError" in errors[-1]:  # another text would fare no better
                break
        else:
            return None
    return errors[0]
