"""Fetches models' weights into the hub's cache ahead of need, while Ray starts or torch is imported.

It is only a head start. Whoever needs the weights calls `model_folder`, which waits for the files under way, fetches
the rest, and explains any failure. A process of its own does the work, since a download cannot be cancelled.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from rljob.core.roles import loaded_models
from rljob.models.resolve import model_folder, weight_files
from rljob.processes.lifetime import dying_with_parent
from rljob_api.job import Spec
from rljob_api.model import Model
from rljob_api.roles import PRODUCER, VISION, reward_role

log = logging.getLogger(__name__)


def missing_models(spec: Spec, role: str | None = None) -> list[Model]:
    """The hub's models that are not yet in the cache: all of a job's, or those that one role loads."""
    models = [named.model for named in loaded_models(spec, role)]
    if role in (PRODUCER, VISION):
        models.append(spec.model)
    for index, reward in enumerate(spec.rewards):
        if reward.model and role in (None, reward_role(index) if reward.role else PRODUCER):
            models.append(reward.model)
    pinned = {(model.name, model.revision): model for model in models if model.revision}  # a folder has no revision
    return [model for model in pinned.values() if not _is_cached(model)]


def start_download(models: list[Model], env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes] | None:
    """Starts the process, if there is anything to fetch. It ends with the calling thread at the latest."""
    if not models:
        return None
    names = [f"{model.name}@{model.revision}" for model in models]
    command = dying_with_parent([sys.executable, "-P", "-m", __name__, *names])
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env={**os.environ, **(env or {})})


@contextmanager
def downloading(spec: Spec, in_little_memory: bool) -> Iterator[None]:
    """Fetches all of a job's models for the length of the block. The hub's faster protocol takes gigabytes."""
    models = missing_models(spec)
    process = start_download(models, {"HF_HUB_DISABLE_XET": "1"} if in_little_memory else None)
    if process:
        log.info("Downloading %s", " and ".join(model.name for model in models))
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def _is_cached(model: Model) -> bool:
    config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    if not isinstance(config, str):
        return False
    folder = Path(config).parent
    return all((folder / name).is_file() for name in weight_files(folder))


def main() -> None:
    for pinned in sys.argv[1:]:
        name, _, revision = pinned.rpartition("@")
        model_folder(Model(name=name, revision=revision))


if __name__ == "__main__":
    main()
