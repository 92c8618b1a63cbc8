"""The interface of an inference engine, and what all engines share: tokens in, tokens out, and new weights in place.

Importing this imports neither torch nor transformers.
"""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from rljob.core.episode import SamplingParams, StopReason
from rljob.core.pictures import Picture
from rljob.errors import GroupFailed, ProducerCrashed, WeightsLost, WorkerLost
from rljob.models.families import sees_images, within_rope_limit
from rljob.models.resolve import load_config, load_tokenizer, model_folder
from rljob.models.reward_model import resident_bytes
from rljob.weights.format import Chunk
from rljob_api.job import Spec
from rljob_api.model import Model

T = TypeVar("T")

CPU_CACHE_BYTES = 2 << 30  # the most that the transformers engine's KV cache takes on a CPU
_OFFLOADED_TRAINER_BYTES = 4 << 30  # its context, kernels and buffers for collectives, which grow in the first step
_PRODUCER_BYTES = 2 << 30  # its context, and a reward model's batch or a layer being merged
PATCH_FAILED = (
    "After an update in place, %s did not match the trainer's checksum. "
    "The engine reloads its weights instead, now and from here on."
)


@dataclass(frozen=True)
class Request:
    """An order for one sample after these tokens."""

    tokens: Sequence[int]
    sampling: SamplingParams
    seed: int
    images: tuple[Picture, ...] = ()  # in the order of their placeholders, for which `tokens` has the model's own id
    ignore_end: bool = False  # the end-of-sequence token does not end it, so that a measurement can set its length
    end_tokens: Sequence[int] = ()  # the chat template's ends of a turn, which end it as an end-of-sequence token does
    routing_start: int = 0  # with `keeps_routing`, the first token whose experts are wanted
    episode: Hashable = None  # the same for the calls of one episode, if a later one may go on from this one's cache


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, with the end-of-sequence token or the tokens of the stop text."""

    tokens: list[int]
    logprobs: list[float]  # after temperature, top-k and top-p
    versions: list[int]
    stop_reason: StopReason
    masks: list[bytes] = field(default_factory=list)  # with `keeps_masks`, each token's `SAMPLING_MASK`
    # With `keeps_routing`, [tokens, layers, top k]: from the request's `routing_start` to the last token but one.
    routed_experts: NDArray | None = None
    cached_tokens: int = field(default=0, compare=False)  # of the request's, which came from the prefix cache


class Engine(ABC):
    """Samples from the policy. Once it has failed, every call raises ProducerCrashed."""

    worker_peak_bytes = 0  # the most memory that any one of its worker processes has held
    _failure: str | None = None
    _is_asleep = False

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """One sample. Concurrent requests are batched, and equal prompts are computed once.

        Cancelling it frees its place. Raises GroupFailed if this request cannot be served, and WorkerLost if none can.
        """

    @abstractmethod
    async def update(self, version: int, chunks: Iterable[Chunk]) -> None:
        """Applies the chunks in order. Running requests keep their tokens and go on under the new weights.

        Taking the next chunk may block, so an engine does that on a thread. If it raises WeightsLost, so does this.
        """

    async def sleep(self, keep_weights: bool = False) -> None:
        """Frees the KV cache. No request may be running, and none may come until `wake`.

        Unless they are kept on the accelerator, the weights are discarded too. The first update or request after
        waking then loads the newest ones from the host.
        """
        if not self._is_asleep:
            with self._all_or_fail("going to sleep"):
                self._is_asleep = True
                await self._offload(keep_weights)

    async def wake(self) -> None:
        """Comes back at the version that it had."""
        if self._is_asleep:
            with self._all_or_fail("waking"):
                await self._onload()
                self._is_asleep = False

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _offload(self, keep_weights: bool) -> None: ...

    @abstractmethod
    async def _onload(self) -> None: ...

    @abstractmethod
    def _release_callers(self) -> None:
        """Wakes whoever waits for the engine, which has failed."""

    def _fail(self, reason: str) -> None:
        if not self._failure:
            self._failure = reason
            self._release_callers()

    def _require_alive(self) -> None:
        if self._failure:
            raise ProducerCrashed(self._failure)

    def _require_awake(self) -> None:
        self._require_alive()
        if self._is_asleep:  # also on a CPU, so that the mistake shows before it meets an accelerator
            raise WorkerLost("the engine was given work while it slept")

    @contextmanager
    def _all_or_fail(self, what: str) -> Iterator[None]:
        """Ends the engine unless the block finishes, since it may have changed half of the weights."""
        self._require_alive()
        try:
            yield
        except WeightsLost:  # which comes while chunks are taken, before any weight changes
            raise
        except Exception as error:
            self._fail(f"{what} failed: {error}")
            raise ProducerCrashed(self._failure) from error
        except BaseException:
            self._fail(f"{what} was cancelled")
            raise


class Limits:
    """Which requests a model can serve, and where they end."""

    def __init__(self, model: Model) -> None:
        from transformers import GenerationConfig

        folder = model_folder(model)
        config = load_config(model)
        text_config = config.get_text_config()
        self.tokenizer = load_tokenizer(model)
        self.placeholder: Any = config.image_token_id if sees_images(config) else None  # the token for an image's part
        self.vocabulary = text_config.vocab_size
        positions = getattr(text_config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        self.context = within_rope_limit(text_config, positions)
        has_own = Path(folder, "generation_config.json").exists()
        named = getattr(GenerationConfig.from_pretrained(folder) if has_own else text_config, "eos_token_id", None)
        self.end_tokens = {self.tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])}

    def max_length(self, request: Request) -> int:
        """How long the request may grow, with its prompt. Raises GroupFailed if it cannot be served."""
        length = len(request.tokens)
        sampling = request.sampling
        if not 0 < length < self.context:
            raise GroupFailed(f"a prompt has {length} tokens, and the engine takes 1 to {self.context - 1}")
        if min(request.tokens) < 0 or max(request.tokens) >= self.vocabulary:
            raise GroupFailed(f"a prompt has a token outside the model's vocabulary of {self.vocabulary}")
        if sampling.max_new_tokens < 1 or not sampling.temperature >= 0:
            raise GroupFailed(f"cannot sample {sampling.max_new_tokens} tokens at temperature {sampling.temperature}")
        if request.images and self.placeholder is None:
            raise GroupFailed("a prompt has images, but the model reads only text")
        features = sum(picture.placeholders for picture in request.images)
        if features and (found := request.tokens.count(self.placeholder)) != features:
            raise GroupFailed(f"a prompt has {found} image placeholders, but its images have {features} features")
        return min(length + sampling.max_new_tokens, self.context)

    def last_tokens(self, request: Request) -> list[int]:
        """The tokens that end the request as soon as they are sampled."""
        last = {*self.end_tokens, *request.end_tokens, self.placeholder}
        return [] if request.ignore_end else [token for token in last if token is not None]

    def stop_reason(self, request: Request, tokens: Sequence[int]) -> StopReason | None:
        """Why the last of the sampled tokens ends the request, if it does."""
        if tokens[-1] in self.last_tokens(request):
            # A placeholder is not forbidden, for that would change the probabilities. But no image can follow it.
            return StopReason.IMAGE_TOKEN if tokens[-1] == self.placeholder else StopReason.END
        if request.sampling.stop:
            # A token is at least a byte. One more keeps the leading space, which some tokenizers strip.
            reach = max(len(text.encode()) for text in request.sampling.stop) + 1
            tail = self.tokenizer.decode(tokens[-reach:], clean_up_tokenization_spaces=False)
            if any(text and text in tail for text in request.sampling.stop):
                return StopReason.STOP_TEXT
        if len(tokens) >= request.sampling.max_new_tokens:
            return StopReason.MAX_NEW_TOKENS
        return StopReason.MAX_EPISODE_TOKENS if len(request.tokens) + len(tokens) >= self.context else None


class OncePerImage(Generic[T]):
    """Work on an image, which its first request starts. The result is kept for as long as its group keeps the image."""

    def __init__(self, work: Callable[[Picture], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._tasks: weakref.WeakKeyDictionary[Picture, asyncio.Task[T]] = weakref.WeakKeyDictionary()

    async def __call__(self, picture: Picture) -> T:
        if picture not in self._tasks:
            self._tasks[picture] = asyncio.create_task(self._work(picture))
        try:
            return await asyncio.shield(self._tasks[picture])
        except Exception:
            self._tasks.pop(picture, None)  # the error's traceback would keep the image alive
            raise


def some_of(tensors: Collection[str]) -> str:
    """Tensors' names, for a message."""
    others = f" and {len(tensors) - 1} more tensors" if len(tensors) > 1 else ""
    return f"{min(tensors)}{others}"


def reserved_bytes(spec: Spec, device_type: str) -> int:
    """The memory that others on the engine's accelerator need while it is awake."""
    weights = resident_bytes(spec, device_type)
    work = _PRODUCER_BYTES if weights or spec.model.lora else 0
    return weights + work + (_OFFLOADED_TRAINER_BYTES if spec.producers.colocate else 0)
