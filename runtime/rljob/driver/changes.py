"""What differs between two attempts at a run, and which differences matter.

Both sides are records as in `run.json`. They hold no secrets, so a new token or signature is no difference.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rljob.core.recipe import recipe_of
from rljob.redaction import plain_parameters, public_spec
from rljob_api.job import Spec
from rljob_api.lifecycle import Lifecycle

Record = dict[str, Any]
Changes = dict[str, dict[str, Any]]  # `from` and `to`, by dotted path

_LIFECYCLE = "|".join(Lifecycle().model_dump())
_NO_EFFECT = re.compile(
    rf"({_LIFECYCLE}|producers|consumers|driver|head|nodePools|storage|scheduling|image|env|envFrom|podTemplate"
    r"|(\w+|rewards\.\d+)\.role|tracking|checkpoint\.(?!resumeFrom)\w+|libraries"
    r"|training\.(maxTokensPerMicrobatch|activationCheckpointing|syncEveryMicrobatch|offload)|code\.configMap"
    r"|training\.(compile|flashAttention|prefetch|weightDelta)|(.*\.)?model\.flashLinearAttention"
    r"|rollout\.(patchWeights|mergeLora|discardWeights)"
    r"|((rewards|.*\.tools)\.\d+|.*\.(program|environment))\.concurrency"
    r"|.*\.container\.(concurrency|startTimeoutSeconds)"
    r"|data\.train\.\d+\.(path|subset|split|encoding)|data\.eval\.\d+\.encoding"  # the rows themselves are compared
    r")(\..+)?"
)
_FREE_IN_AN_EXTENSION = re.compile(
    r"(training\.(steps|epochs)|evaluation|data\.eval|sandbox|rollout\.(engine|engineArgs|timeoutSeconds)"
    r"|(rewards\.\d+|.*\.program)\.(timeoutSeconds|memoryLimit))(\..+)?"
)
_MODEL = re.compile(
    r"model\.(name|revision|configOverrides|fingerprint\.weights|lora\.(rank|alpha|target(Modules|Parameters)|path))"
    r"|model\.images|visionEncoder\.train"
)
# rljob 0.1.0 stored these for fields that were left out. Now the preset decides.
_FORMER_DEFAULTS = {"training.updatesPerStep": 1, "algorithm.lengthPenalty.factor": 1.0}
_SHOWN_CHANGES = 12
_SHOWN_CHARACTERS = 120


@dataclass(frozen=True)
class Provenance:
    """What a spec names without holding it."""

    modules: dict[str, bytes] = field(default_factory=dict)  # the source of the user's modules, by file name
    models: dict[str, dict[str, str]] = field(default_factory=dict)  # of each local model, by its field
    eval_rows: str = ""  # the fingerprint of the evaluation sets


def job_record(spec: Spec, provenance: Provenance) -> Record:
    """The keys of `run.json` that say what is trained, and how."""
    fields = spec.model_dump(mode="json")
    digests = {"data.eval.rows": provenance.eval_rows} if provenance.eval_rows and spec.data.eval else {}
    for path, value in by_path(fields):
        parameters = plain_parameters(str(value)) if path.endswith(".url") and ".rows." not in path else []
        if parameters:
            digests[f"{path}.query"] = _digest("&".join(parameters).encode())
    return {
        "spec": public_spec(fields),
        "code": {name: _digest(source) for name, source in provenance.modules.items()},
        "fingerprints": provenance.models,
        "digests": digests,
    }


def changes_between(old: Record, new: Record) -> Changes:
    """How two records differ in what both know: rljob 0.1.0 kept no modules and no fingerprints."""
    before = _settings(old)
    after = _settings(new)
    paths = before.keys() | after.keys()
    if "code" not in old:
        paths = {path for path in paths if not path.startswith("code.files.") or path in before}
        paths.discard("data.keepEvalPrompts")  # it kept them with no such field
    paths |= _unlisted(old).keys() & _unlisted(new).keys()
    before |= _unlisted(old)
    after |= _unlisted(new)
    differing = sorted(path for path in paths if before.get(path) != after.get(path))
    return {path: {"from": before.get(path), "to": after.get(path)} for path in differing}


def since_step(changes: Changes, record: Record, step: int) -> Changes:
    """Changes from a run's latest attempt, as changes from the attempt that trained `step`."""
    found = dict(changes)
    for entry in reversed(record["changes"]):
        if entry.get("step", -1) >= step:
            for path, change in entry["fields"].items():
                found[path] = {"from": change["from"], "to": found.get(path, change)["to"]}
    return {path: change for path, change in sorted(found.items()) if change["from"] != change["to"]}


def of_the_model(changes: Changes) -> Changes:
    """The changes after which a checkpoint's weights would mean something else."""
    return {path: change for path, change in changes.items() if _MODEL.fullmatch(path)}


def of_the_result(changes: Changes, is_extended: bool = False) -> Changes:
    """The changes that can affect a run's result. Further steps may be evaluated otherwise, or by another engine."""
    return {
        path: change
        for path, change in changes.items()
        if not _NO_EFFECT.fullmatch(path) and not (is_extended and _FREE_IN_AN_EXTENSION.fullmatch(path))
    }


def by_the_user(changes: Changes, old: Record, spec: Spec) -> Changes:
    """The changes, less those that the same manifest would have because a default has changed since rljob 0.1.0."""
    given = dict(by_path(spec.model_dump(mode="json", include={"training", "algorithm"})))
    former = {} if "code" in old else {path: value for path, value in _FORMER_DEFAULTS.items() if path not in given}
    return {path: change for path, change in changes.items() if path not in former or change["from"] != former[path]}


def breaks(record: Record) -> list[str]:
    """A sentence for each step before and after which the run's figures may not compare. It has no values."""
    told = []
    parent = record.get("parent")
    fork = [{"step": parent["step"], "fields": parent["changes"]}] if parent else []
    for entry in fork + record.get("changes", []):
        paths = [path.removeprefix("code.files.") for path in of_the_result(entry["fields"])]
        paths = [path for path in paths if path not in ("training.steps", "training.epochs")]
        if paths and entry.get("step") != 0:
            when = f"After step {entry['step']}" if "step" in entry else f"In attempt {entry['attempt']}"
            more = ", and more" if len(paths) > _SHOWN_CHANGES else ""
            told.append(f"{when} the run was changed: {', '.join(paths[:_SHOWN_CHANGES])}{more}.")
    return told


def in_words(changes: Changes) -> list[str]:
    told = [_in_words(path, change["from"], change["to"]) for path, change in changes.items()]
    if len(told) > _SHOWN_CHANGES:
        # One of each section first, so that many changed rows cannot hide a changed reward.
        firsts = {path.partition(".")[0]: index for index, path in reversed(list(enumerate(changes)))}
        order = sorted(range(len(told)), key=lambda index: index not in firsts.values())
        return [*(told[index] for index in order[:_SHOWN_CHANGES]), f"and {len(told) - _SHOWN_CHANGES} more"]
    return told


def without_secrets(record: Record) -> Record:
    """A stored record as this rljob would have written it. rljob 0.1.0 stored secrets as they were."""
    changes = [
        entry | {"fields": {path: _public_change(path, change) for path, change in entry["fields"].items()}}
        for entry in record["changes"]
    ]
    return record | {"spec": public_spec(record["spec"]), "changes": changes}


def by_path(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The values that are set in a stored spec, each with its dotted path. A list of plain values is one value."""
    is_unset = value == [] and not path.endswith(".targetModules")  # which has every layer if it is left out
    if isinstance(value, list) and (is_unset or any(isinstance(item, dict) for item in value)):
        value = dict(enumerate(value))
    if isinstance(value, dict) and path != "model.configOverrides":  # in which a null is a setting too
        for name, inner in value.items():
            yield from by_path(inner, f"{path}.{name}" if path else name)
    elif value is not None:
        yield path, value


def _settings(record: Record) -> dict[str, Any]:
    """The spec's values by path, with a digest for each module, whether that is inline or in a file."""
    fields = record["spec"]
    with suppress(ValueError):  # fills in the fields that were added since it was stored
        spec = Spec.model_validate(fields)
        fields = spec.model_dump(mode="json")
        fields["training"]["updatesPerStep"] = recipe_of(spec).updates
    inline = {name: _digest(text.encode()) for name, text in fields["code"]["files"].items()}
    return dict(by_path(fields | {"code": fields["code"] | {"files": inline | record.get("code", {})}}))


def _unlisted(record: Record) -> dict[str, Any]:
    """What the stored spec does not show, by path."""
    models = {f"{owner}.fingerprint": parts for owner, parts in record.get("fingerprints", {}).items()}
    return dict(by_path(models | {"libraries": record.get("libraries")})) | record.get("digests", {})


def _digest(source: bytes) -> str:
    """A digest that is the same for a file and for its inlined text, whatever its line endings."""
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _in_words(path: str, old: Any, new: Any) -> str:
    if path.startswith("code.files."):
        fate = "is no longer used" if new is None else "has been edited"
        return f"your code in {path.removeprefix('code.files.')} {'is new' if old is None else fate}"
    if path == "data.eval.rows":
        return "data.eval has other rows"
    if path.endswith(".url.query"):
        return f"{path.removesuffix('.query')} has another query"
    owner, mark, part = path.partition(".fingerprint.")
    if mark and owner.endswith(("model", "lora")):
        files = "other weights or another config" if part == "weights" else "another tokenizer or chat template"
        return f"the folder of {owner}.{'path' if owner.endswith('lora') else 'name'} now holds {files}"
    return f"{path} is {_short(old)} there and {_short(new)} here"


def _short(value: Any) -> str:
    text = json.dumps(value)
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _public_change(path: str, change: dict[str, Any]) -> dict[str, Any]:
    """A change without its secrets. Those depend on where a value stands, so it is put back in an empty spec."""
    hidden = {}
    for side, value in change.items():
        keys = path.split(".")
        nested = value
        for key in reversed(keys):
            nested = [nested] if key.isdecimal() else {key: nested}
        nested = public_spec(nested)
        for key in keys:
            if isinstance(nested, dict | list):  # a header whose name has a dot is hidden as a whole
                nested = nested[0] if isinstance(nested, list) else nested[key]
        hidden[side] = None if value is None else nested
    return hidden
