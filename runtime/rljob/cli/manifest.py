"""`rljob check`, `rljob manifest` and `rljob import`, which read or write a job and start no worker."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rljob.usercode import local_modules
from rljob_api.job import Spec
from rljob_api.manifest import load_document, load_manifest, local_inputs, validate
from rljob_api.profile import ProfileSpec

if TYPE_CHECKING:
    from rljob.driver.preflight import Plan
    from rljob.peers.settings import Imported

log = logging.getLogger(__name__)

SERVER_FIELDS = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


def check_job(manifest: Path, overrides: Sequence[str], show: int, fit: bool = False) -> None:
    from rljob.cli.launch import fitted

    job = load_manifest(manifest, overrides)
    folder = str(manifest.absolute().parent)
    spec = fitted(job.spec) if fit else job.spec
    with redirect_stdout(sys.stderr):
        plan, found = _profile(spec, folder) if isinstance(spec, ProfileSpec) else _job(spec, folder)
    for prompt in islice(plan.data.train.in_file_order(), show):
        tools = {"tools": prompt.tools} if prompt.tools else {}
        shown = {"messages": prompt.messages, **tools, "answer": prompt.answer}
        print(json.dumps(shown, ensure_ascii=False, default=str))
    print(f"{job.name} is ready: {found}.", file=sys.stderr)


def _job(spec: Spec, folder: str) -> tuple["Plan", str]:
    from rljob.driver.preflight import preflight
    from rljob.profiler.capacity import needs

    plan = preflight(spec, folder)
    roles = needs(plan, local=True, on_pods=bool(spec.storage.persistent_volume_claim or spec.storage.uri))
    print("Estimated peak memory, in GiB where no unit is given:", *roles, sep="\n  ")
    if any(need.estimate.pods.gpus and not need.room for need in roles):
        print("  To compare this with the accelerators, give the roles a `pool` that has `acceleratorMemory`.")
    for warning in (warning for need in roles for warning in need.warnings):
        log.warning("%s", warning)
    sets = [f"{len(prompts):,} in {name}" for name, prompts in plan.data.eval.items()]
    prompts = ", ".join([f"{len(plan.data.train):,} training prompt{'s' * (len(plan.data.train) != 1)}", *sets])
    return plan, f"{plan.spec.model.name} on the {plan.engine} engine, {prompts}"


def _profile(spec: ProfileSpec, folder: str) -> tuple["Plan", str]:
    from rljob.profiler.preflight import prepare
    from rljob.profiler.tables import left_out_lines

    plan = prepare(spec, folder)
    print(*plan.setups, *left_out_lines(plan), sep="\n")
    return plan.jobs[plan.recommended_for[:2]], f"{len(plan.setups):,} setups, and {len(plan.left_out):,} left out"


class _Dumper(yaml.SafeDumper):
    """Writes code as blocks, and quotes all that `kubectl` would read as something other than text."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        quote = "'" if text in ("y", "Y", "n", "N") or text[:1] in "+-.0123456789" else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else quote)


_Dumper.add_representer(str, _Dumper.represent_str)


def portable_manifest(manifest: Path, overrides: Sequence[str], name: str | None) -> str:
    """The manifest as YAML, with the overrides applied and its code inlined."""
    document = portable_document(manifest, overrides, name)
    for place in local_inputs(document, manifest, overrides):
        if os.path.exists(place.path):
            log.warning("%s is on this machine. `kubectl rljob submit` takes it along to the job's pods.", place.path)
    return as_yaml(document)


def portable_document(manifest: Path, overrides: Sequence[str], name: str | None) -> dict[str, Any]:
    """The job as it was written, with the overrides applied, and with its modules and a sweep's files inlined."""
    spec = load_manifest(manifest, overrides).spec
    document = load_document(manifest, overrides)
    folder = str(manifest.absolute().parent)
    metadata = {key: value for key, value in (document.get("metadata") or {}).items() if key not in SERVER_FIELDS}
    document["metadata"] = metadata | ({"name": name} if name else {})
    if isinstance(spec, ProfileSpec):
        spec = _with_axes_inlined(spec, document)
    if modules := local_modules(spec, folder):
        document["spec"]["code"] = (document["spec"].get("code") or {}) | {"files": spec.code.files | modules}
        log.info("Inlined %s. Whoever can read the job can read them.", ", ".join(modules))
    programs = [agent.program for agent in spec.data.agents(spec.agent).values() if agent.program]
    for word in (word for program in programs for word in program.command or ()):
        if word.removeprefix("./") not in modules and "/" in word and os.path.exists(os.path.join(folder, word)):
            log.warning("%s is on this machine. The job's pods need it in their image or on their claim.", word)
    validate(document, str(manifest))
    return document


def print_imported(imported: "Imported") -> None:
    print(as_yaml(imported.manifest), end="")
    if imported.notes:
        print("Not carried over, or not exactly:", *imported.notes, sep="\n  ", file=sys.stderr)


def as_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _with_axes_inlined(spec: ProfileSpec, document: dict[str, Any]) -> ProfileSpec:
    from rljob.profiler.setups import with_files_read

    sweep = with_files_read(spec.sweep)
    if files := spec.sweep.files.model_dump(exclude_none=True):
        values = sweep.model_dump(mode="json", exclude_defaults=True)
        document["spec"]["sweep"] |= {axis: values[axis] for axis in files}
        del document["spec"]["sweep"]["files"]
        log.info("Inlined the values in %s.", ", ".join(files.values()))
    return spec.model_copy(update={"sweep": sweep})
