"""The best and worst of a run's logged episodes, cut to a size that a page can hold."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rljob.core.episode import Branch
from rljob.storage import Folder, read_lines

MAX_FILES = 6  # of training, and as many of evaluation
EACH_END = 5  # episodes of a file, at the top and at the bottom
MAX_MESSAGES = 60
MAX_BRANCHES = 16
MAX_CHARACTERS = 30_000  # of one episode
BRANCH = "branch"  # stands for the role in a branch's title
_FEWEST_MESSAGES = 8  # of a branch
_ENDING_CHARACTERS = 300


class MessageView(NamedTuple):
    """A message, a tool call or the title of a branch, as text."""

    role: str
    text: str


class EpisodeView(NamedTuple):
    """An episode as the page shows it."""

    reward: float
    facts: list[str]
    messages: list[MessageView]
    ending: str  # the beginning of its last message
    copies: int  # episodes of the file with these very messages and reward


class EpisodeFile(NamedTuple):
    """One file of `episodes/`."""

    title: str
    path: str
    size: int
    best: list[EpisodeView]
    worst: list[EpisodeView]


def read_episode_files(run: Folder) -> Iterator[EpisodeFile]:
    """The latest first, and steps that are spread evenly back to the first."""
    names = (run / "episodes").names()
    for prefix, title in (("step", "Step"), ("eval-step", "Evaluation at step")):
        matches = [found for name in names if (found := re.fullmatch(rf"{prefix}-(\d+)\.jsonl", name, re.ASCII))]
        matches.sort(key=lambda match: -int(match[1]))
        for position in np.linspace(0, len(matches) - 1, min(len(matches), MAX_FILES)):
            match = matches[round(position)]
            path = f"episodes/{match[0]}"
            if lines := [line for line in read_lines(run, path) if _has_reward(line)]:
                yield EpisodeFile(f"{title} {match[1]}", path, len(lines), *_ends(lines))


def _has_reward(line: dict[str, Any]) -> bool:
    return isinstance(line.get("reward"), int | float) and math.isfinite(line["reward"])


def _ends(lines: list[dict[str, Any]]) -> tuple[list[EpisodeView], list[EpisodeView]]:
    """Copies are shown once, and no episode is both among the best and the worst."""
    keys = [(line["reward"], json.dumps([line.get("messages"), _branches(line)], default=vars)) for line in lines]
    copies = Counter(keys)
    distinct = dict(zip(keys, lines, strict=True))
    ranked = sorted(distinct, key=lambda key: -key[0])
    middle = (ranked[0][0] + ranked[-1][0]) / 2
    best = [key for key in ranked if key[0] >= middle][:EACH_END]
    worst = [key for key in reversed(ranked) if key[0] < middle][:EACH_END]
    shown = {key: _episode(distinct[key], copies[key]) for key in best + worst}
    return [shown[key] for key in best], [shown[key] for key in worst]


def _episode(line: dict[str, Any], copies: int) -> EpisodeView:
    about = line.get("rljob", {})
    parts = line.get("reward_parts", {})
    facts = [f"{name} {score:.3g}" for name, score in parts.items()] if len(parts) > 1 else []
    facts += [f"{about.get('source')} row {about.get('row')}", f"stop: {line.get('stop_reason')}"]
    if about.get("outcome") in ("filtered", "stale"):
        facts.append(about["outcome"])
    if line.get("answer") is not None:
        facts.append(f"answer: {_shortened(_text(line['answer']), 120)}")
    for reward, notes in line.get("reward_notes", {}).items():
        facts += [f"{reward} {name}: {_shortened(_text(note), 120)}" for name, note in notes.items()]
    branches = _branches(line)
    facts += [f"{len(branches)} branches"] if branches else []
    messages = list(_tree(branches)) if branches else _conversation(line.get("messages", []), MAX_MESSAGES)
    # What short messages leave of their share goes to the long ones.
    room = MAX_CHARACTERS
    limit = room
    for done, length in enumerate(sorted(len(message.text) for message in messages)):
        limit = room // (len(messages) - done)
        if length > limit:
            break
        room -= length
    shown = [MessageView(role, _shortened(text, limit)) for role, text in messages]
    ending = _conversation(line.get("messages", [])[-1:], MAX_MESSAGES)
    return EpisodeView(line["reward"], facts, shown, ending[-1].text[:_ENDING_CHARACTERS] if ending else "", copies)


def _branches(line: dict[str, Any]) -> list[Branch]:
    """Those that the line has. A column of the row's may have the same name."""
    count = line.get("rljob", {}).get("branches")
    return [Branch(**fields) for fields in line["branches"]] if count else []


def _tree(branches: list[Branch]) -> Iterator[MessageView]:
    """Each branch under its title, in the order of the log. They share the room for messages."""
    half = MAX_BRANCHES // 2
    most = max(_FEWEST_MESSAGES, MAX_MESSAGES // len(branches))
    for index, branch in enumerate(branches):
        if index < half or index >= len(branches) - half:
            yield MessageView(BRANCH, branch.title(index))
            yield from _conversation(branch.messages, most)
        elif index == half:
            yield MessageView(BRANCH, f"[… {len(branches) - MAX_BRANCHES:,} branches left out …]")


def _conversation(messages: list[dict[str, Any]], most: int) -> list[MessageView]:
    parts = [part for message in messages for part in _parts(message)]
    if (extra := len(parts) - most) > 0:
        parts[most // 2 : most // 2 + extra] = [MessageView("", f"[… {extra:,} messages left out …]")]
    return parts


def _parts(message: dict[str, Any]) -> Iterator[MessageView]:
    role = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    calls = message.get("tool_calls")
    if message.get("content") or not calls:
        yield MessageView(role, _text(message.get("content") or ""))
    for call in calls or ():
        function = call.get("function") or call
        yield MessageView("call", f"{function.get('name')}({_text(function.get('arguments', ''))})")


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "\n".join(str(part.get("text") or f"[{part['type']}]") for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _shortened(text: str, limit: int) -> str:
    """The end is kept too, since that is where the answer is."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit // 2 * 2:,} characters left out …]\n{text[-(limit // 2) :]}"
