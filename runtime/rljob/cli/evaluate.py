"""`rljob eval` and `rljob sample`, which play episodes with producers alone."""

import asyncio
import itertools
import json
import logging
import os
import re
import statistics
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rljob.cli.launch import Launch, connected, fitted, only_producing
from rljob.cli.results import write_checkpoint
from rljob.core.episode import Episode, Group, Message
from rljob.driver.evaluation import Evaluation
from rljob.driver.loop import evaluate
from rljob.driver.metrics import episode_lines
from rljob.driver.preflight import Plan, preflight
from rljob.driver.run_folder import RunFolder
from rljob.errors import UserError
from rljob.models.resolve import ADAPTER_CONFIG
from rljob.stats.catalogue import set_scores
from rljob_api.job import Spec
from rljob_api.model import Lora, Model

log = logging.getLogger(__name__)

SAMPLES_SHOWN = 4  # of each prompt, unless more are asked for
_SAMPLING = ("temperature", "topP", "topK")  # what `rollout` and `evaluation` both say, each with its own defaults


def evaluate_job(spec: Spec, model: str | None, output: Path | None, launch: Launch) -> None:
    """Evaluates a model on `data.eval`, and prints the stats."""
    if not spec.data.eval:
        raise UserError("data.eval is empty, so there is nothing to evaluate on. Add a source to it.")
    spec = spec.model_copy(update={"data": spec.data.model_copy(update={"keep_eval_prompts": True})})  # none is trained
    with _planned(spec, model, output, launch) as plan:
        values = _play(plan, output, launch, keeps_episodes=bool(output)).values()
    line = {"step": 0, **values}
    parts = set_scores([line], 1, by_column=True)
    for set_name, (score,) in set_scores([line], 1).items():
        print(f"Reward on {set_name}: {score}", file=sys.stderr)
        prefix = f"{set_name}/{spec.evaluation_of(set_name).group_by}="
        for name, (part,) in parts.items():
            if name.startswith(prefix):
                print(f"  {name.removeprefix(prefix)}: {part}, of {part.scored:,}", file=sys.stderr)
    print(json.dumps(values), file=launch.stdout)


def sample_job(
    spec: Spec, model: str | None, output: Path | None, prompts: int, samples: int | None, launch: Launch
) -> None:
    """Plays the first prompts of each training source as a rollout would, and prints the episodes."""
    if spec.is_supervised:
        raise UserError(
            "algorithm.name is sft, which samples no training episodes. `rljob check --show N` prints its rows, and "
            "`rljob eval --output FILE` saves the model's answers to data.eval."
        )
    fields = spec.model_dump(mode="json", exclude_none=True)
    fields["evaluation"] = {name: value for name, value in fields["rollout"].items() if name in _SAMPLING}
    fields["evaluation"]["samplesPerPrompt"] = samples or min(SAMPLES_SHOWN, spec.rollout.samples_per_prompt)
    for source in fields["data"]["eval"]:
        source.pop("evaluation", None)
    with _planned(Spec.model_validate(fields), model, output, launch) as plan:
        sets = {source.name: source[:prompts] for source in plan.data.train.sources}
        played = _play(replace(plan, data=replace(plan.data, eval=sets)), output, launch, keeps_episodes=True)
    groups = played.kept_groups()
    for group in groups:
        print(_printable("\n".join(group_in_words(group))), end="\n\n", file=launch.stdout)
    if failed := sum(map(len, sets.values())) - len(groups):
        log.warning("%d of the prompts failed and are left out. The last cause: %s", failed, played.last_error)
    rewards = [[episode.reward for episode in group.episodes] for group in groups]
    summary = f"The mean reward is {statistics.fmean(map(statistics.fmean, rewards)):.4g}."
    if len(rewards[0]) > 1 and not spec.teacher:
        varied = sum(len(set(each)) > 1 for each in rewards)
        summary += f" Rewards differ within {varied} of {len(groups)} groups, and a group teaches by its differences."
    print(summary, file=sys.stderr)


def group_in_words(group: Group) -> Iterator[str]:
    """The prompt, and then each episode with its rewards and what they read."""
    prompt = group.prompt
    yield f"=== {prompt.source}, row {prompt.row}"
    openings = zip(*map(_opening, group.episodes), strict=False)
    shared = len(list(itertools.takewhile(lambda messages: len(set(messages)) == 1, openings)))
    yield from _opening(group.episodes[0])[:shared]
    if prompt.answer is not None:
        yield _labelled("answer", str(prompt.answer))
    for number, episode in enumerate(group.episodes, 1):
        yield f"--- Episode {number}: reward {episode.reward:.4g}, {episode.length:,} tokens, {episode.stop_reason}"
        for index, branch in enumerate(episode.branches):
            yield f"  > {branch.title(index)}"
            yield from map(_in_words, branch.messages[0 if index else shared :])
        if not episode.branches:
            yield from map(_in_words, episode.messages[shared:])
        for name in episode.reward_parts | episode.reward_notes:
            score = f"{episode.reward_parts[name]:.4g}" if name in episode.reward_parts else "no score"
            notes = episode.reward_notes.get(name, {}).items()
            told = [f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in notes]
            yield f"  * {name}: {'; '.join([score, *told])}"


def _opening(episode: Episode) -> list[str]:
    """The messages before the model's first one, in words. An agent may open each episode differently."""
    messages = episode.branches[0].messages if episode.branches else episode.messages
    first = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    return [_in_words(message) for message in messages[:first]]


def _in_words(message: Message) -> str:
    """A message's text, and the tool calls that are not written in it."""
    text = message["content"]
    for call in (each["function"] for each in message.get("tool_calls", ())):
        if call["name"] not in message["content"]:
            text += f"\n{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
    return _labelled(message["role"], text if message["content"] else text.lstrip())


def _labelled(label: str, text: str) -> str:
    return f"  {label + ':':11}{textwrap.indent(text, ' ' * 13).removeprefix(' ' * 13)}"


def _printable(text: str) -> str:
    """With control characters spelt out, since a model can write those that command a terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


@contextmanager
def _planned(spec: Spec, model: str | None, output: Path | None, launch: Launch) -> Iterator[Plan]:
    if output:
        _write(output, b"", mode="ab")  # so that a mistake in it shows before the work
    with model_at(model, spec.model, is_local=launch.address is None) as chosen:
        spec = only_producing(spec.model_copy(update={"model": chosen}))
        yield preflight(fitted(spec) if launch.fit else spec, launch.folder)


def _play(plan: Plan, output: Path | None, launch: Launch, keeps_episodes: bool) -> Evaluation:
    evaluation = Evaluation(plan.spec, plan.data.eval, version=0, kept_episodes=sys.maxsize if keeps_episodes else 0)
    with connected(plan, launch.address, managed=False) as cluster:
        asyncio.run(evaluate(evaluation, plan, cluster, launch.monitor))
    if output:
        _write(output, b"".join(episode_lines(0, [(group, "evaluated") for group in evaluation.kept_groups()])))
        log.info("The episodes are in %s", output)
    return evaluation


def _write(output: Path, content: bytes, mode: str = "wb") -> None:
    if output.parts[:1] and output.parts[0].endswith(":"):  # what is left of a URL
        raise UserError(f"--output {output} is not a local file. Name one, such as episodes.jsonl.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open(mode) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written ({error.strerror}). Choose another file.") from error


@contextmanager
def model_at(location: str | None, own: Model, is_local: bool) -> Iterator[Model]:
    """The job's model with the weights at `--model`: a model, an adapter, a checkpoint or a run folder."""
    if location is None:
        yield own
        return
    is_here = os.path.exists(location)
    location = os.path.abspath(location) if is_here else location.rstrip("/")
    saved = re.fullmatch(r"(.*)/checkpoints/step-(\d+)", location)
    if saved or ((is_here or "://" in location) and RunFolder(location).record):
        if not is_local:
            raise UserError("--model is a checkpoint, which the cluster cannot load. Name its `rljob export`.")
        with tempfile.TemporaryDirectory(prefix="rljob-model-") as folder:
            step = write_checkpoint(saved[1] if saved else location, int(saved[2]) if saved else None, folder)
            log.info("Using the checkpoint of step %d", step)
            yield own.model_copy(update={"name": folder, "revision": None, "lora": None})
    elif Path(location, ADAPTER_CONFIG).is_file() and not Path(location, "config.json").is_file():
        yield _with_adapter(own, location)
    else:  # a model that a run exported has its adapter merged in
        yield own.model_copy(update={"name": location, "revision": None, "lora": None})


def _with_adapter(own: Model, path: str) -> Model:
    """The job's model under an adapter, at the revision that the adapter was trained on."""
    base = None
    revision = None
    with suppress(ValueError, AttributeError):  # the preflight says what is wrong with it
        config = json.loads(Path(path, ADAPTER_CONFIG).read_bytes())
        base = config.get("base_model_name_or_path")
        revision = config.get("revision")
    if base and base != own.name:
        log.warning("%s was trained on %s, and is put on %s. For another, set model.name.", path, base, own.name)
        revision = None
    return own.model_copy(update={"revision": own.revision or revision, "lora": Lora.model_validate({"path": path})})
