"""Carries what the compiler has made from one attempt's pods to the next's, in the checkpoints.

It is pickles and machine code, and whoever may write a run folder must not thereby run code in the job. So it is signed
with the token of the job's Ray cluster, whose holder can do that already. On Kubernetes a job keeps its token through
all attempts. `rljob run` makes a new one each time, and finds torch's own cache on the machine's disk.
"""

import hashlib
import hmac
import logging
import os
from contextlib import suppress

import torch

from rljob.errors import first_line
from rljob.storage import Folder

log = logging.getLogger(__name__)

_TOKEN_ENV = "RAY_AUTH_TOKEN"
_SUFFIX = ".compiled"
_SIGNATURE_BYTES = hashlib.sha256().digest_size


def signed_compile_cache() -> bytes | None:
    """All that this process has compiled, after its signature."""
    if not os.environ.get(_TOKEN_ENV) or not (saved := torch.compiler.save_cache_artifacts()):
        return None
    return _signature(saved[0]) + saved[0]


def write_compile_cache(url: str, stem: str, signed: bytes) -> None:
    """Adds it to a checkpoint's shards. If the folder cannot be written, they report that."""
    with suppress(OSError):
        Folder(url).write(stem + _SUFFIX, signed)


def load_compile_cache(url: str) -> None:
    """Fills torch's cache on this pod from a checkpoint's shards, with what this job has signed."""
    if not os.environ.get(_TOKEN_ENV):
        return
    folder = Folder(url)
    try:
        for content in (folder.read(name) for name in folder.names() if name.endswith(_SUFFIX)):
            artifacts = content[_SIGNATURE_BYTES:]
            if hmac.compare_digest(content[:_SIGNATURE_BYTES], _signature(artifacts)):
                torch.compiler.load_cache_artifacts(artifacts)
    except Exception as error:  # a cache is no reason to end an attempt
        log.warning("Compiling anew, as the checkpoint's compile cache does not load: %s", first_line(error))


def _signature(artifacts: bytes) -> bytes:
    """It covers torch's version, since another's pickles may mean something else."""
    return hmac.digest(os.environ[_TOKEN_ENV].encode(), f"torch {torch.__version__}\n".encode() + artifacts, "sha256")
