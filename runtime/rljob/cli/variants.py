"""`--sweep`: a job's variants, one for each combination of values, and running them in turn."""

import hashlib
import itertools
import json
import logging
import math
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from rljob.cli import api
from rljob.errors import Interrupted, UserError
from rljob.redaction import public_url
from rljob_api.manifest import load_document, load_job, validate
from rljob_api.schema import MAX_NAME_LENGTH

log = logging.getLogger(__name__)

MAX_VARIANTS = 100
_PLACES_OF_ONE_RUN = {"storage.path": "/", "tracking.tensorboard.path": "/", "tracking.wandb.name": "-"}


class Variant(NamedTuple):
    """One combination of a sweep's values."""

    name: str
    overrides: list[str]  # all that make it of the manifest, its name included


def variants_of(manifest: Path, overrides: Sequence[str], sweeps: Sequence[str], name: str | None) -> list[Variant]:
    """Every combination, each validated. The last `--sweep` varies fastest."""
    axes = dict(map(_axis, sweeps))
    if len(axes) < len(sweeps):
        raise UserError("--sweep names a field twice. Give all its values at once, as in training.seed=1,2,3.")
    if (count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise UserError(f"--sweep has {count:,} combinations, and the limit is {MAX_VARIANTS}. Give fewer values.")
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    name = name or str((load_document(manifest, overrides).get("metadata") or {}).get("name") or "rljob")
    variants = []
    for values, own_name in zip(combinations, _names(name, combinations), strict=True):
        swept = [f"{field}={value}" for field, value in values.items()]
        try:
            document = load_document(manifest, [*overrides, *swept])
        except UserError as error:
            raise UserError(str(error).replace("--set", "--sweep", 1)) from None
        validate(document, f"{manifest}, as {own_name}")
        own = [f"metadata.name={json.dumps(own_name)}"]
        for field, joint in _PLACES_OF_ONE_RUN.items():
            place = document["spec"]
            for key in field.split("."):
                place = (place or {}).get(key)
            if place and field not in axes:
                own.append(f"{field}={json.dumps(place.rstrip('/') + joint + own_name, ensure_ascii=False)}")
        variants.append(Variant(own_name, [*overrides, *swept, *own]))
    return variants


def run_variants(
    manifest: Path, variants: Sequence[Variant], output: str | None, fit: bool, address: str | None, port: int | None
) -> None:
    """Trains each in a process and a folder of its own. One that fails does not stop the others."""
    load_job(manifest, variants[0].overrides)
    folders = {variant.name: f"{(output or 'runs').rstrip('/')}/{variant.name}" for variant in variants}
    failures: dict[str, Exception] = {}
    for number, (name, overrides) in enumerate(variants, 1):
        log.info("Run %d of %d: %s", number, len(variants), name)
        try:
            api.run(manifest, output=folders[name], overrides=overrides, fit=fit, address=address, metrics_port=port)
        except KeyboardInterrupt:  # the run alone was signalled
            raise Interrupted from None
        except (UserError, RuntimeError) as error:
            failures[name] = error
    if done := [public_url(folder) for name, folder in folders.items() if name not in failures]:
        print(f"To compare the runs: rljob report {shlex.join(done)}", file=sys.stderr)
    if failures:
        kind = UserError if all(isinstance(error, UserError) for error in failures.values()) else ChildProcessError
        causes = [f"{name}: {error}" for name, error in failures.items()]
        raise kind("\n  ".join([f"{len(failures)} of {len(variants)} runs failed.", *causes]))


def _axis(sweep: str) -> tuple[str, list[str]]:
    """A field, and its values as they were typed. They are read as a YAML list, so one may hold commas in brackets."""
    field, _, text = sweep.partition("=")
    listed = f"[{text}]"
    try:
        parsed = yaml.compose(listed, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        parsed = None
    if not isinstance(parsed, yaml.SequenceNode) or not parsed.value:
        raise UserError(f"--sweep {field[:200]}: write FIELD=A,B, as in training.seed=1,2,3.")
    values = [listed[node.start_mark.index : node.end_mark.index] for node in parsed.value]
    if len(set(values)) < len(values):
        raise UserError(f"--sweep {field[:200]} has a value twice. Give each once.")
    field = field.strip().removeprefix("spec.")
    if field == "metadata.name":
        raise UserError("--sweep metadata.name: each run is named after its values. Sweep another field.")
    return field, values


def _names(job: str, combinations: list[dict[str, str]]) -> list[str]:
    """For each, a name that Kubernetes takes. Other values do not change it, unless they are spelt alike."""

    def spelt(values: dict[str, str]) -> str:
        words = [f"{field.rpartition('.')[2]} {value}" for field, value in values.items()]
        return "-".join([job, *re.findall("[a-z0-9]+", " ".join(words).lower())])

    def hashed(values: dict[str, str]) -> str:
        digest = hashlib.sha256(json.dumps([job, values]).encode()).hexdigest()[:6]
        return f"{spelt(values)[: MAX_NAME_LENGTH - 7].rstrip('-')}-{digest}"

    uses = Counter(map(spelt, combinations))
    fitting = {name for name, count in uses.items() if count == 1 and len(name) <= MAX_NAME_LENGTH}
    return [spelt(values) if spelt(values) in fitting else hashed(values) for values in combinations]
