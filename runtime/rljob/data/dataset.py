"""Reads all of a job's sources, checks every row, and drops those that are too long or are held out."""

import hashlib
import itertools
import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljob.core.episode import IMAGE_MARK, Message, Prompt, with_image_marks
from rljob.core.images import Size, image_size
from rljob.data import MAX_ROW_SIZE, TOO_LARGE, Row
from rljob.data.formats import Origin, shortest_float32
from rljob.data.held_out import find_eval_prompts
from rljob.data.images import Kept, Spool, as_image, images_column, without_pixels
from rljob.data.mixture import Mixture, Prompts
from rljob.data.prompts import RowShape
from rljob.data.sources import read_rows
from rljob.errors import UserError
from rljob.redaction import redact
from rljob_api.data import Source
from rljob_api.job import Spec

CountTokens = Callable[..., Sequence[int]]  # the length of each conversation, with any tools that follow them
AnswerCheck = Callable[[Spec, str], Callable[[Any], str | None]]

_SLACK = 4  # tokens for each message, where its text meets the template's
_MOST_WORDS = 30_000
_COMMON = 2  # uses in one batch
_BATCH = 1024
_IMAGE_READERS = 16  # threads, which mostly wait for a store
_HALF_A_PAIR = "the prompt holds half of a surrogate pair, such as \\ud83d. Remove it."
_canonical = json.JSONEncoder(sort_keys=True, default=str, check_circular=False).encode


@dataclass(frozen=True)
class Datasets:
    """A job's training prompts and evaluation sets, with what the user should know about their reading."""

    train: Mixture
    eval: Mapping[str, Sequence[Prompt]]
    notices: list[str]
    eval_fingerprint: str = ""  # of the evaluation sets' rows


class _Checked(NamedTuple):
    """A row that makes a prompt, if it is short enough."""

    row: int
    unsure: list[Message] | None  # the messages, if they may be too long and have not been counted
    length: int | None  # in tokens, if they have been counted
    pickled: bytes
    content: bytes  # the same for equal rows, which a pickle is not
    images: Sequence[Kept]
    origin: Origin
    line: int


def load_data(
    spec: Spec,
    count_tokens: CountTokens,
    longest_prompt: int,
    tool_tokens: Mapping[str, int] | None = None,
    answer_check: AnswerCheck | None = None,
    images: Callable[[Size], int] | None = None,
    begun_with: str | None = None,
) -> Datasets:
    """Loads the job's training mixture and evaluation sets.

    `tool_tokens` is what describing the tools adds to each prompt, by source.
    `answer_check` gives, for a source's name, a function that refuses an answer or may return a notice about it.
    `images` gives the tokens that an image of some size takes, if the model sees images.
    `begun_with` is the data's fingerprint in the run that this job goes on with, if there is one.
    """
    data = spec.data
    loader = _Loader(spec, Lengths(count_tokens), longest_prompt, tool_tokens or {}, answer_check, images)
    names = iter(data.source_names)
    train = [loader.load(source, f"data.train[{i}]", next(names)) for i, source in enumerate(data.train_sources)]
    fingerprint = loader.digest.hexdigest()
    loader.digest = hashlib.sha256()
    evaluation = [loader.load(source, f"data.eval[{i}]", next(names)) for i, source in enumerate(data.eval)]
    keeps_places = begun_with == fingerprint
    for prompts in train:
        loader.hold_out(prompts, evaluation, keeps_places)
    if keeps_places and any(prompts.held_out for prompts in train):
        loader.notices.append(
            "The run began with those rows, so its evaluation may be of prompts that it has trained on. "
            "They are skipped from here on."
        )
    mixture = Mixture(train, data.shuffle, spec.training.seed, fingerprint, keeps_places)
    sets = {prompts.name: prompts for prompts in evaluation}
    return Datasets(mixture, sets, list(dict.fromkeys(loader.notices)), loader.digest.hexdigest())


class _WordCosts(dict[bytes, int]):
    """Tokens by word. An unknown word costs one for each byte."""

    def __missing__(self, word: bytes) -> int:
        return len(word) + 1  # with its space


class Lengths:
    """Counts prompts' tokens, or says cheaply that one fits: tokenising takes several times as long as reading.

    The cheap bound is that no token is shorter than a byte, and that common words have a known cost.
    """

    def __init__(self, count_tokens: CountTokens) -> None:
        self._count_tokens = count_tokens
        self._overheads: dict[tuple[str, ...], int] = {}
        self._costs = _WordCosts()

    def surely_fits(self, messages: list[Message], limit: int) -> bool:
        room = limit - self._overhead(messages) - _SLACK * len(messages)
        texts = [_text_of(message) for message in messages]
        return sum(map(len, texts)) <= room or sum(map(self._by_words, texts)) <= room

    def exactly(self, conversations: list[list[Message]]) -> Sequence[int]:
        """The lengths. Also learns the words that are common in them, so that fewer prompts need this."""
        if conversations and len(self._costs) < _MOST_WORDS:
            uses = Counter(word for messages in conversations for word in _text_of(messages[-1]).split(b" "))
            new = [word for word, count in uses.items() if count >= _COMMON and word not in self._costs]
            texts = ["x x", *(f"x {word.decode()} x" for word in new)]
            without, *lengths = self._count_tokens([[{"role": "user", "content": text}] for text in texts])
            self._costs.update((word, max(1, length - without)) for word, length in zip(new, lengths, strict=True))
        return self._count_tokens(conversations)

    def with_tools(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> int | None:
        """The length of a prompt that has tools or their calls, on whose markup there is no bound. Else None."""
        for message in messages:
            if tools or message["role"] == "tool" or "tool_calls" in message:
                json.dumps([messages, tools], ensure_ascii=False, default=str).encode()  # raises on lone surrogates
                return self._count_tokens([messages], tools)[0]
        return None

    def _by_words(self, text: bytes) -> int:
        first, *others = text.split(b" ")
        return len(first) + sum(map(self._costs.__getitem__, others))

    def _overhead(self, messages: list[Message]) -> int:
        roles = tuple([message["role"] for message in messages])
        if roles not in self._overheads:  # which also tries each sequence of roles on the template
            self._overheads[roles] = self._count_tokens([[{"role": role, "content": "x"} for role in roles]])[0]
        return self._overheads[roles]


def _text_of(message: Message) -> bytes:
    """A message's text. With other fields, such as a name, it counts twice, for a template's markup around them."""
    return (message["content"] if len(message) == 2 else json.dumps(message, default=str) * 2).encode()


@dataclass
class _Loader:
    """Loads a job's sources one by one, and gathers their notices and fingerprint."""

    spec: Spec
    lengths: Lengths
    longest_prompt: int  # that the model's context has room for
    tool_tokens: Mapping[str, int]
    answer_check: AnswerCheck | None
    image_tokens: Callable[[Size], int] | None

    def __post_init__(self) -> None:
        self.notices: list[str] = []
        self.digest = hashlib.sha256()

    def load(self, source: Source, field: str, name: str) -> Prompts:
        shape = RowShape(self.spec, source, field, name)
        prompts = Prompts(name, shape)
        self.digest.update(f"source {source.weight}".encode())
        limit, limit_name = self._limit(name, is_evaluated=field.startswith("data.eval"))
        room = limit - self.tool_tokens.get(name, 0)
        rows = self._checked_rows(prompts, room)
        too_long = 0
        cut = 0
        truncates = self.spec.data.truncation and self.spec.data.max_prompt_tokens == limit
        while batch := list(itertools.islice(rows, _BATCH)):
            lengths = iter(self.lengths.exactly([row.unsure for row in batch if row.unsure]))
            for row, added in zip(batch, self._added_by_images(batch, prompts.spool), strict=True):
                length = next(lengths) if row.unsure else row.length
                if length is not None and length + added > room:
                    if row.images or not truncates:  # an image's tokens cannot be cut
                        too_long += 1
                        continue
                    cut += 1
                if row.origin.is_held_out:
                    prompts.held_out[len(prompts)] = f"the held-out file {row.origin.name}"
                prompts.append(row.row, row.pickled)
                self.digest.update(row.content)
        self.notices += [f"{name}: {notice}" for notice in sorted(shape.notices)]
        over = f"over {limit:,} tokens ({limit_name})"
        if not prompts:
            cause = f"every prompt is {over}. Raise the limit or shorten them" if too_long else "it has no rows"
            raise UserError(f"{field} ({redact(source.path or name)}): {cause}.")
        if cut:
            self.notices.append(f"{name}: truncates {cut:,} of {len(prompts):,} prompts, which are {over}.")
        if too_long:
            total = too_long + len(prompts)
            self.notices.append(f"{name}: dropped {too_long:,} of {total:,} rows, with prompts {over}.")
        return prompts

    def hold_out(self, train: Prompts, evaluation: list[Prompts], has_begun: bool) -> None:
        """Settles which training rows are held out. `has_begun` is for a run that began with them all."""
        for index, name in find_eval_prompts(train, evaluation).items():
            train.held_out[index] = f"the evaluation set {name}"
        found = train.held_out
        if not found:
            return
        name = train.name
        places = " and ".join(f"{count:,} in {place}" for place, count in Counter(found.values()).items())
        share = f"{len(found):,} of {len(train):,} rows, whose prompts are held out: {places}"
        keep = self.spec.data.keep_eval_prompts
        if keep or (has_begun and len(found) == len(train)):
            keeper = "data.keepEvalPrompts" if keep else "the run, which began with them and has no others,"
            self.notices.append(f"{name}: {keeper} keeps {share}. Their scores are of prompts that were trained on.")
            train.held_out = {}
        elif len(found) == len(train):
            raise UserError(
                f"{train.shape.field} ({redact(train.shape.source.path or name)}): no row is left to train on, since "
                f"every prompt is held out: {places}. Evaluate on other rows, as with the splits train[:80%] and "
                "train[80%:], or set data.keepEvalPrompts: true."
            )
        else:
            self.notices.append(f"{name}: left out {share}. To train on them too, set data.keepEvalPrompts: true.")

    def _limit(self, name: str, is_evaluated: bool) -> tuple[int, str]:
        """The most tokens of a source's prompts, and why."""
        settings = self.spec.evaluation_of(name) if is_evaluated else self.spec.rollout
        room = min(self.longest_prompt, (settings.max_episode_tokens or self.longest_prompt + 1) - 1)
        limit = min(self.spec.data.max_prompt_tokens or room, room)
        return limit, "data.maxPromptTokens" if limit < room else "an episode has no room for more"

    def _added_by_images(self, batch: list[_Checked], spool: Spool) -> list[int]:
        """The tokens that each row's images add, found by opening them. Each one's mark is counted already."""
        count = self.image_tokens
        if not count:
            return [0] * len(batch)

        def added(row: _Checked) -> int:
            try:
                return sum(count(image_size(spool.take(kept))) - 1 for kept in row.images)
            except UserError as error:
                raise UserError(f"{row.origin} {row.line}: {error}") from None

        with ThreadPoolExecutor(_IMAGE_READERS) as readers:
            return list(readers.map(added, batch))

    def _checked_rows(self, prompts: Prompts, room: int) -> Iterator[_Checked]:
        name = prompts.name
        shape = prompts.shape
        found = read_rows(shape.source, shape.field, shape.columns, self.notices)
        check = self.answer_check(self.spec, name) if self.answer_check and not shape.has_replies else None
        left_out = 0
        noticed = False
        has_images = False
        unseen = None  # a column of images that the job does not name
        for index, (origin, line, original) in enumerate(itertools.islice(found, shape.source.limit)):
            try:
                added = origin.partition.keys() - original.keys() if origin.partition else ()
                row = shape.transformed(origin.partition | original)
                if row is None:
                    left_out += 1
                    continue
                written = shape.written_messages(row)
                answer = shape.answer(row)
                if origin.has_float32 and shape.transform and isinstance(answer, float):
                    answer = shortest_float32(answer)  # which may have come from any column
                notice = check(answer) if check else None
                if notice and not noticed:
                    self.notices.append(f"{origin} {line}: {notice}")
                    noticed = True
                kept: list[Kept] = []
                images = shape.images(row)
                unseen = unseen or (None if images else images_column(row))
                if images or self.image_tokens:
                    written = self._marked(written, len(images), shape.images_setting)
                    kept = [prompts.spool.keep(as_image(image, origin.folder)) for image in images]
                    row = without_pixels(row)
                    has_images = has_images or bool(kept)
                messages = shape.for_templates(written, row)
                tools = shape.tools(row)
                # The fingerprint is of what the file holds: roles and calls as written, and no folder's name.
                own: Row = {key: value for key, value in row.items() if key not in added} if added else row
                pickled, content = _serialised((messages, answer, row, tools, *kept), (written, answer, own))
                length = self.lengths.with_tools(messages, tools)
                is_unsure = messages and length is None and (kept or not self.lengths.surely_fits(messages, room))
                unsure = messages if is_unsure else None
                yield _Checked(index, unsure, length, pickled, content, kept, origin, line)
            except UnicodeEncodeError:
                raise UserError(f"{origin} {line}: {_HALF_A_PAIR}") from None
            except RecursionError:
                raise UserError(f"{origin} {line}: the row is nested too deeply. Fix or remove it.") from None
            except UserError as error:
                raise UserError(f"{origin} {line}: {error}") from None
        if unseen and not has_images:
            self.notices.append(
                f"{name}: the model gets no images, though the rows have some in `{unseen}`. "
                f"To show them to a vision-language model, set {shape.images_setting} to {unseen}."
            )
        elif self.image_tokens and not has_images:
            remedy = f"If they have some, set {shape.images_setting}."
            self.notices.append(f"{name}: the model gets no images from the rows. {remedy}")
        if left_out:
            self.notices.append(f"{name}: the transform left out {left_out:,} rows.")

    def _marked(self, messages: list[Message], images: int, setting: str) -> list[Message]:
        if not self.image_tokens:
            raise UserError(
                f"the row has images, but {self.spec.model.name!r} is read as a text model. "
                "Name a vision-language model. For Qwen3.5 or Gemma 3, set model.images to true."
            )
        messages = with_image_marks(messages, images)
        marks = sum(message["content"].count(IMAGE_MARK) for message in messages)
        if marks and marks != images:  # with none, an environment has yet to open the episode
            raise UserError(
                f"the prompt has {marks} of {IMAGE_MARK}, but the row has {images} images. "
                f"Check {setting}, and write one {IMAGE_MARK} for each image, or none."
            )
        return messages


def _serialised(stored: tuple[Any, ...], fingerprinted: tuple[Any, ...]) -> tuple[bytes, bytes]:
    try:
        pickled = pickle.dumps(stored)
        content = _canonical(fingerprinted).encode()
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise UserError(f"the row should hold plain data only: {error}.") from None
    if len(pickled) > MAX_ROW_SIZE:
        raise UserError(TOO_LARGE)
    return pickled, content
