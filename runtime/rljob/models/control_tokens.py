"""Keeps text from becoming the tokens that give a conversation its structure, such as the end of a turn."""

import copy
import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

# Put inside a token's name, it splits the name in two for the tokenizer, and is then left out of the tokens. It is
# plain letters so that it comes through any template unchanged.
_BREAK = "rljob0break0mark"


class ControlTokens:
    """Some of a tokenizer's added tokens, by name."""

    def __init__(self, tokenizer: Any, names: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        longest_first = sorted({name for name in names if len(name) > 1}, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def as_text(self, value: Any) -> Any:
        """A copy of a text, or of messages, in which `encode` takes these names for ordinary characters."""
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.as_text(inner) for inner in value]
        while isinstance(value, str) and self.pattern.search(value):  # again, where two names overlap
            value = self.pattern.sub(lambda name: name[0][0] + _BREAK + name[0][1:], value)
        return value

    def encode(self, text: str) -> list[int]:
        """The tokens of a text that holds what `as_text` gave. The tokenizer adds none of its own."""
        return self.inputs(text, add_special_tokens=False)["input_ids"]

    def continuation(self, text: str) -> list[int]:
        """As `encode`, for a text that follows others. SentencePiece would put a space before one that stands first."""
        return self.encode(_BREAK + text)

    def inputs(self, *texts: str, add_special_tokens: bool) -> dict[str, list[int]]:
        """All that the tokenizer makes of one text or a pair: ids, mask and, for some encoders, segments."""
        if not any(map(has_breaks, texts)):
            return dict(self._tokenizer(*texts, add_special_tokens=add_special_tokens, verbose=False))
        encoded = self._breaking(*texts, add_special_tokens=add_special_tokens, verbose=False)
        mark = self._breaking.convert_tokens_to_ids(_BREAK)
        kept = [index for index, token in enumerate(encoded["input_ids"]) if token != mark]
        return {name: [values[index] for index in kept] for name, values in encoded.items()}

    @functools.cached_property
    def _breaking(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_tokens([_BREAK], special_tokens=True)
        return tokenizer


def has_breaks(text: str) -> bool:
    return _BREAK in text


def special_names(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


def control_names(tokenizer: Any, rendered: Collection[str]) -> set[str]:
    """The special tokens, and other added tags that a template wrote around messages, as DeepSeek's roles are."""
    tags = (name for name in tokenizer.get_added_vocab() if re.fullmatch(r"[<\[〈].+[>\]〉]", name))
    return special_names(tokenizer) | {tag for tag in tags if any(tag in text for text in rendered)}
