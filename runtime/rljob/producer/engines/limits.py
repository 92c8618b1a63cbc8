"""Which requests a model can serve and where they end, alike for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from rljob.core.episode import StopReason
from rljob.errors import GroupFailed
from rljob.models.families import sees_images, within_rope_limit
from rljob.producer.engine import Request


@dataclass(frozen=True)
class Limits:
    tokenizer: Any
    end_tokens: frozenset[int]
    vocabulary: int
    context: int
    placeholder: int | None = None  # the token that stands for a part of an image

    @classmethod
    def load(cls, folder: str, config: Any, trust_remote_code: bool) -> "Limits":
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        placeholder = config.image_token_id if sees_images(config) else None
        config = config.get_text_config()
        has_own = Path(folder, "generation_config.json").exists()
        named = getattr(GenerationConfig.from_pretrained(folder) if has_own else config, "eos_token_id", None)
        ends = {tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])} - {None}
        context = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        return cls(tokenizer, frozenset(ends), config.vocab_size, within_rope_limit(config, context), placeholder)

    def max_length(self, request: Request) -> int:
        """How long the request may grow, with its prompt. Raises GroupFailed if it cannot be served."""
        length = len(request.tokens)
        if not 0 < length < self.context:
            raise GroupFailed(f"a prompt has {length} tokens, and the engine takes 1 to {self.context - 1}")
        if min(request.tokens) < 0 or max(request.tokens) >= self.vocabulary:
            raise GroupFailed(f"a prompt has a token outside the model's vocabulary of {self.vocabulary}")
        if request.max_new_tokens < 1 or not request.temperature >= 0:
            raise GroupFailed(f"cannot sample {request.max_new_tokens} tokens at temperature {request.temperature}")
        if request.images and self.placeholder is None:
            raise GroupFailed("a prompt has images, but the model reads only text")
        return min(length + request.max_new_tokens, self.context)

    def check_placeholders(self, request: Request, features: int) -> None:
        if (found := sum(token == self.placeholder for token in request.tokens)) != features:
            raise GroupFailed(f"a prompt has {found} image placeholders, but its images have {features} features")

    def last_tokens(self, request: Request) -> list[int]:
        """Those that end the request as soon as they are sampled."""
        last = {*self.end_tokens, request.end_token, self.placeholder}
        return [] if request.ignore_end else [token for token in last if token is not None]

    def stop_reason(self, request: Request, tokens: Sequence[int]) -> StopReason | None:
        """Why the last of the sampled tokens ends the request, if it does."""
        if tokens[-1] in self.last_tokens(request):
            # A placeholder is not forbidden, for that would change the probabilities. But no image can follow it.
            return StopReason.IMAGE_TOKEN if tokens[-1] == self.placeholder else StopReason.END
        if request.stop:
            # A token is at least a byte. One more keeps the leading space, which some tokenizers strip.
            reach = max(len(text.encode()) for text in request.stop) + 1
            tail = self.tokenizer.decode(tokens[-reach:], clean_up_tokenization_spaces=False)
            if any(text and text in tail for text in request.stop):
                return StopReason.STOP_TEXT
        if len(tokens) >= request.max_new_tokens:
            return StopReason.MAX_NEW_TOKENS
        return StopReason.MAX_EPISODE_TOKENS if len(request.tokens) + len(tokens) >= self.context else None
