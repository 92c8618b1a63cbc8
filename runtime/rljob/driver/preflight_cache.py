"""What one attempt's preflight has worked out, kept in the run folder for the next.

Each result is stored as plain JSON under a digest of all that it depends on. So no entry is ever out of date, and a
file that is missing or damaged only costs the work again.
"""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rljob.core.episode import Message
from rljob.data.dataset import CountTokens
from rljob.models.fingerprint import weights_digest
from rljob.storage import Folder
from rljob_api.job import Spec

FILE = "attempts/preflight.json"
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, so a younger file could change unseen
_LIBRARIES = ("rljob", "transformers", "tokenizers", "jinja2")


class PreflightCache:
    """Prompts' lengths and local weights' digests. It keeps only what this preflight has asked for."""

    def __init__(self, root: Folder | None = None) -> None:
        self._stored: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        self._versions = [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]
        if root:
            with suppress(OSError, ValueError, TypeError):
                self._stored = dict(json.loads(root.read(FILE)))

    def save(self, root: Folder) -> None:
        if self._used != self._stored:
            root.write(FILE, json.dumps(self._used, separators=(",", ":")).encode())
            self._stored = self._used

    def weights_digest(self, files: list[Path], config: dict[str, Any]) -> str:
        """Reads the files unless they are as they were. Any write moves a file's ctime, which no program can set."""
        try:
            stats = [file.stat() for file in files]
        except OSError:
            return weights_digest(files, config)  # which explains it
        if any(time.time() - stat.st_ctime < SETTLED_SECONDS for stat in stats):
            return weights_digest(files, config)
        states = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        inputs = [list(map(str, files)), states, config]
        return self._remembered(inputs, lambda: weights_digest(files, config), lambda kept: isinstance(kept, str))

    def counting(self, count_tokens: CountTokens, spec: Spec, fingerprint: dict[str, str] | None) -> CountTokens:
        """`count_tokens` of the job's model, which a revision pins, or else its folder's `fingerprint`."""
        if spec.model.trust_remote_code and not spec.model.revision:  # no fingerprint covers a tokenizer's own code
            return count_tokens
        tokenizer = _digest([spec.model.model_dump(mode="json"), fingerprint, spec.image])

        def count(conversations: Sequence[list[Message]], tools: list[dict[str, Any]] | None = None) -> Sequence[int]:
            def is_sound(kept: Any) -> bool:
                return isinstance(kept, list) and list(map(type, kept)) == [int] * len(conversations)

            inputs = [tokenizer, conversations, tools]
            return self._remembered(inputs, lambda: list(count_tokens(conversations, tools)), is_sound)

        return count

    def _remembered(self, inputs: list[Any], compute: Callable[[], Any], is_sound: Callable[[Any], bool]) -> Any:
        key = _digest([self._versions, inputs])
        kept = self._stored.get(key)
        self._used[key] = kept if is_sound(kept) else compute()
        return self._used[key]


def _digest(inputs: list[Any]) -> str:
    """Of the `repr`, since JSON would lose what a template can see, such as a date's type."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
