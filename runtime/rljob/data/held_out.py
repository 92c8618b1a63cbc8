"""Finds the evaluation prompts among the training rows.

Two rows are the same prompt if they ask the same question about the same images. The question is the conversation
without its system message, both as it is shown and as it was before `promptTemplate`.

Some questions, such as "Play the game", say nothing alone: rows that share one differ in their *context*, which is
their own system message and tools or, for an agent, all their columns. Such rows must have the same context too.
"""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rljob.core.episode import IMAGE_MARK, Message, Prompt
from rljob.core.images import read_image
from rljob.data import is_blank
from rljob.data.mixture import Prompts

_Words = tuple[str, ...]  # a text for each turn
_Question = tuple[_Words, tuple[str, ...]]  # with its images


class _Asking(NamedTuple):
    """One row that asks a question."""

    place: int  # its index in its `Prompts`
    context: bytes
    answer: bytes | None


def find_eval_prompts(train: Prompts, evaluation: Sequence[Prompts]) -> dict[int, str]:
    """The indices of the training rows that an evaluation set has too, each with that set's name."""
    sought = [{words for prompt in each for words in _wordings(each, prompt)} for each in evaluation]
    anywhere = set().union(*sought)
    if not anywhere:
        return {}
    shared = (anywhere.intersection(_wordings(train, prompt)) for prompt in train)
    suspects = {index: wordings for index, wordings in enumerate(shared) if wordings}
    found: dict[int, str] = {}
    for each, own in zip(evaluation, sought, strict=True):
        indices = [index for index, wordings in suspects.items() if not own.isdisjoint(wordings)]
        for index in (*_same_prompts(train, indices, each), *_same_rows(train, each)):
            found.setdefault(index, each.name)
    return found


def _same_prompts(train: Prompts, suspects: list[int], evaluation: Prompts) -> Iterator[int]:
    if not suspects:
        return
    agents = (train.shape.agent, evaluation.shape.agent)
    opens_episodes = any(agent.is_self_contained for agent in agents)
    reads_columns = any(agent.is_multi_turn for agent in agents)
    evaluated = _by_question(evaluation, range(len(evaluation)), reads_columns)
    for question, rows in _by_question(train, suspects, reads_columns).items():
        if others := evaluated.get(question):
            is_generic = not any(question) or any(_is_generic(each, opens_episodes) for each in (rows, others))
            contexts = {other.context for other in others}
            yield from (row.place for row in rows if not is_generic or row.context in contexts)


def _same_rows(train: Prompts, evaluation: Prompts) -> Iterator[int]:
    """Rows of one table, which two transforms may have worded differently."""
    ours, theirs = (each.shape.source for each in (train, evaluation))
    is_one_table = (ours.path, ours.subset, ours.split) == (theirs.path, theirs.subset, theirs.split)
    if ours.path and is_one_table and ours.transform != theirs.transform:
        numbers = set(evaluation.rows)
        yield from (index for index, number in enumerate(train.rows) if number in numbers)


def _is_generic(rows: list[_Asking], opens_episodes: bool) -> bool:
    """Whether the rows that ask one question are different tasks. With one answer, they are one task in variants."""
    if len({row.context for row in rows}) == 1:
        return False
    answers = {row.answer for row in rows}
    return opens_episodes or len(answers) > 1 or None in answers


def _by_question(prompts: Prompts, indices: Sequence[int], reads_columns: bool) -> dict[_Question, list[_Asking]]:
    questions = defaultdict(list)
    for index in indices:
        prompt = prompts[index]
        own = prompt.messages[1:] if prompts.shape.system_prompt else prompt.messages
        system = [message["content"] for message in own if message["role"] == "system"]
        # As text, since a CSV file has "7" where JSON has 7.
        columns = {str(name): each if isinstance(each, dict) else str(each) for name, each in prompt.fields.items()}
        context = _digest(columns if reads_columns else [system, prompt.tools])
        asking = _Asking(index, context, None if is_blank(prompt.answer) else _digest(prompt.answer))
        images = tuple(map(_image_identity, prompt.images))
        for words in _wordings(prompts, prompt):
            questions[words, images].append(asking)
    return questions


def _wordings(prompts: Prompts, prompt: Prompt) -> set[_Words]:
    messages = [message for message in prompt.messages if message["role"] != "system"]
    texts = tuple([_plain(_text_of(message)) for message in messages])
    wordings = {texts}
    if prompts.shape.has_replies:  # a conversation to learn gives away the reply to each of its beginnings
        wordings = {texts[:index] for index, message in enumerate(messages) if message["role"] == "assistant"}
    if values := prompts.shape.template_values(prompt.fields):
        return wordings | {(*shown[:-1], _plain(" ".join(values))) for shown in wordings}
    return wordings


def _text_of(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"] + (_digest(calls).hex() if calls else "")


def _plain(text: str) -> str:
    """Without what varies between copies of a question: case, spacing, and how accents are composed."""
    return " ".join(unicodedata.normalize("NFC", text.replace(IMAGE_MARK, " ")).casefold().split())


def _image_identity(image: bytes | str) -> str:
    """An image behind a URL is not fetched again."""
    return image if isinstance(image, str) and "://" in image else hashlib.sha256(read_image(image)).hexdigest()


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).digest()
