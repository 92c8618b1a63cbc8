"""`spec.data`: the sources of prompts."""

import re
from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field, model_validator

from rljob_api.agent import Agent, Truncation
from rljob_api.rollout import SetEvaluation
from rljob_api.section import Section, is_unset, rule

SEED_ROWS = 10_000
NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_./-]*$"
_LOGIN = re.compile(r"\A(?:[^/@]*@)+|\A[^/:@]*:(?!\d+/)[^@]*@")  # a password may hold a slash


class Source(Section):
    """One dataset."""

    name: str | None = Field(None, max_length=128, pattern=NAME_PATTERN)
    """Its name in stats and in the ledger. The name of the file or hub dataset if left out."""
    path: str | None = Field(None, min_length=1, max_length=2048)
    """A hub id, a file, a folder, a glob or a URL. Files may be JSON Lines, JSON, CSV, TSV, Parquet or Arrow."""
    rows: list[dict[str, Any]] | None = None
    """The rows themselves, in place of `path`."""
    subset: str | None = None
    """The subset of a hub dataset, or the subfolder of a folder."""
    split: str | None = None
    """The split of a hub dataset, or a word in the names of a folder's files. A file, or `rows`, is the one split
    `train`. Any split may be sliced, as in `train[:80%]`, `train[-500:]` or `train[:10%]+train[20%:]`."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1251`. Needed if it is not UTF-8 or UTF-16, and cannot be detected."""
    limit: int | None = Field(None, ge=1)
    """Uses only this many rows, from the top."""
    weight: float | None = Field(None, gt=0)
    """The mixture weight: its share of the training prompts, against the other sources' weights (1 if left out).
    Where no source has a weight, every row is used once in an epoch."""
    prompt_field: str | None = None
    """Replaces `data.promptField` for this source."""
    answer_field: str | None = None
    """Replaces `data.answerField` for this source."""
    completion_field: str | None = Field(None, exclude_if=is_unset)
    """Replaces `data.completionField` for this source."""
    images_field: str | None = None
    """Replaces `data.imagesField` for this source. An empty text gives it no images."""
    tools_field: str | None = Field(None, exclude_if=is_unset)
    """Replaces `data.toolsField` for this source."""
    system_prompt: str | None = None
    """Replaces `data.systemPrompt` for this source."""
    prompt_template: str | None = None
    """Replaces `data.promptTemplate` for this source."""
    transform: str | None = None
    """Replaces `data.transform` for this source."""
    agent: Agent | None = None
    """Replaces `spec.agent` for this source. `{}` gives it none."""
    evaluation: SetEvaluation | None = Field(None, exclude_if=is_unset)
    """For an evaluation set: settings that replace those of `spec.evaluation`."""

    @rule("set path or rows, not both", cel="has(self.path) != has(self.rows)", broken_by={"path": "a.csv", "rows": []})
    def has_one_origin(self) -> bool:
        return (self.path is None) != (self.rows is None)


class Data(Section):
    """The prompts to train and evaluate on."""

    train: list[Source] = Field(default_factory=list, max_length=64)
    """Training sources. An environment or a program that needs none is given rows that hold only a `seed`."""
    eval: list[Source] = Field(default_factory=list, max_length=64)
    """Evaluation (validation) sets, each reported under its own name."""
    prompt_field: str = "prompt"
    """The column that holds the prompt, as text or as messages. A dotted path reaches into nested columns."""
    answer_field: str = "answer"
    """The column that holds the answer, or a list of right answers. A dotted path reaches into nested columns."""
    completion_field: str | None = Field(None, exclude_if=is_unset)
    """For `sft`: the column that holds the reply to learn, as text or as messages. If left out, it is the assistant's
    turns in the prompt, or else `completion`."""
    images_field: str | None = None
    """The column that holds an image or a list of images, for a vision-language model: paths that start at the data
    file's folder, URLs, data URIs or bytes. A dotted path reaches into nested columns."""
    tools_field: str | None = Field(None, exclude_if=is_unset)
    """The column that holds a row's tool schemas, which the model is shown. If left out, it is `tools`, where that
    holds schemas. An empty text shows none."""
    system_prompt: str | None = None
    """A system message for every prompt, in place of any that a row has."""
    prompt_template: str | None = None
    """The user's message, in which `{column}` stands for that column and `{prompt}` for the prompt."""
    transform: str | None = None
    """`module:function`. It is given each row first, and returns a row, or None to leave it out."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer rows are dropped and counted. The tokens of images count too."""
    truncation: Truncation | None = Field(None, exclude_if=is_unset)
    """Keeps longer rows, and cuts away this part of their tokens, the chat template's included. `left` keeps the end of
    the prompt. It needs `maxPromptTokens`."""
    shuffle: bool = True
    """Shuffles the rows: takes each epoch in a new order."""
    keep_eval_prompts: bool = Field(False, exclude_if=is_unset)
    """Trains on held-out rows too: those whose prompts are in `eval`, and a folder's files such as `heldout.jsonl`."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for role, sources in (("train", self.train), ("eval", self.eval)):
            names = [source.name for source in sources if source.name]
            for name in names:
                if names.count(name) > 1:
                    raise ValueError(f"two sources in {role} are named {name!r}. Give each its own name.")
        agents = {source.name: source.agent for source in self.train if source.name}
        for source in self.eval:
            if source.name in agents and agents[source.name] != source.agent:
                raise ValueError(f"two sources named {source.name!r} have different agents. Give each its own name.")
        if self.truncation and not self.max_prompt_tokens:
            raise ValueError("truncation needs maxPromptTokens, the length to cut to. Set it.")
        if any(source.weight for source in self.eval):
            raise ValueError("an evaluation set has a weight, but each is scored whole and alone. Remove it.")
        if any(source.evaluation for source in self.train):
            raise ValueError("a source in train has evaluation settings, which only a set in eval takes. Remove them.")
        return self

    @property
    def train_sources(self) -> list[Source]:
        return self.train or [Source.model_construct(rows=[{"seed": seed} for seed in range(SEED_ROWS)])]

    @property
    def eval_sets(self) -> dict[str, Source]:
        """The sources in `eval`, by name."""
        return dict(zip(self.source_names[len(self.train) or 1 :], self.eval, strict=True))

    def agents(self, default: Agent) -> dict[str, Agent]:
        """Each source's agent, by the source's name."""
        sources = zip(self.source_names, self.train_sources + self.eval, strict=True)
        return {name: source.agent or default for name, source in sources}

    def agent_fields(self, default: Agent) -> dict[str, str]:
        """Where the manifest has each source's agent, by the source's name."""
        own = [f"data.train[{index}].agent" for index in range(len(self.train_sources))]
        own += [f"data.eval[{index}].agent" for index in range(len(self.eval))]
        sources = zip(self.source_names, self.train_sources + self.eval, own, strict=True)
        return {name: "agent" if source.agent in (None, default) else field for name, source, field in sources}

    @property
    def source_names(self) -> list[str]:
        """The name of each source in `train`, and then in `eval`."""
        sources = [("train", source) for source in self.train_sources] + [("eval", source) for source in self.eval]
        return distinct_names((source.name, _name_from_path(source.path) or role) for role, source in sources)


def distinct_names(choices: Iterable[tuple[str | None, str]]) -> list[str]:
    """A unique name for each pair of a given name and a default one. Defaults that are taken get a number."""
    choices = list(choices)
    taken = {given for given, _ in choices}
    names = []
    for given, default in choices:
        numbered = (default if number == 1 else f"{default}-{number}" for number in range(1, len(choices) + 2))
        names.append(given or next(name for name in numbered if name not in taken))
        taken.add(names[-1])
    return names


def _name_from_path(path: str | None) -> str:
    """A source's default name, which is its file's. It never comes from a URL's password or query."""
    scheme, is_url, rest = (path or "").partition("://")
    if is_url:
        query = r"[?#]" if scheme.lower().startswith("http") else r"\?[^/]*="  # elsewhere, `?` may be a glob's
        path = _LOGIN.sub("", re.split(query, rest)[0])
    file = (path or "").rstrip("/").rpartition("/")[2].partition("?")[0]
    return "-".join(re.findall(r"[A-Za-z0-9_]+", file.partition(".")[0]))[:64]
