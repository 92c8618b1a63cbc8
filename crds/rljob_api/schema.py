"""From pydantic models to a CustomResourceDefinition, whose schema must be structural."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from rljob_api.job import CHANGES, RLJob, Spec
from rljob_api.profile import ProfileSpec, RLProfile
from rljob_api.status import ProfileStatus, Status

GROUP = "rljob.dev"
VERSION = "v1alpha1"
MAX_NAME_LENGTH = 47  # KubeRay allows a RayCluster 53, and ours end in the attempt's number
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"  # the head's Service is named after the job
PROFILE_SUFFIX = "profile"
"""Tells a profile's children and folder from those of a job of the same name."""

Schema = dict[str, Any]


def _column(name: str, type: str, field: str, wide: bool = False) -> Schema:
    """A column of `kubectl get`. A wide one shows only with `-o wide`."""
    return {"name": name, "type": type, "jsonPath": f".status.{field}"} | ({"priority": 1} if wide else {})


_PROGRESSING = 'conditions[?(@.type=="Progressing")]'
_COMMON_COLUMNS = [
    _column("Restarts", "integer", "restarts"),
    _column("Reason", "string", f"{_PROGRESSING}.reason"),
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    _column("Seconds left", "integer", "remainingSeconds", wide=True),
]


class Definition(NamedTuple):
    """What the CRD of one of our kinds is made from."""

    manifest: type[BaseModel]
    spec: type[Spec]
    status: type[Status]
    changes: Mapping[str, str]
    max_name_length: int
    columns: list[Schema]
    unused_status: tuple[str, ...] = ()

    @property
    def name_rule(self) -> str:
        return f"must be at most {self.max_name_length} lower-case letters, digits and hyphens, starting with a letter"


DEFINITIONS = {
    "RLJob": Definition(
        RLJob,
        Spec,
        Status,
        CHANGES,
        MAX_NAME_LENGTH,
        [
            _column("Step", "integer", "step"),
            _column("Total", "integer", "totalSteps"),
            _column("Reward", "number", "reward"),
            _column("Kept%", "number", "usage.keptPercent"),
            *_COMMON_COLUMNS,
            _column("Producers", "integer", "producers", wide=True),
            _column("Tokens/s", "number", "tokensPerSecond", wide=True),
            _column("Recoveries", "integer", "recoveries", wide=True),
            _column("GPU-seconds", "integer", "usage.acceleratorSeconds", wide=True),
        ],
    ),
    "RLProfile": Definition(
        RLProfile,
        ProfileSpec,
        ProfileStatus,
        # A sweep's results hold for one set of pods.
        {field: when for field, when in CHANGES.items() if not field.startswith("producers.")},
        MAX_NAME_LENGTH - len(f"-{PROFILE_SUFFIX}"),
        [
            _column("Setups", "integer", "step"),
            _column("Total", "integer", "totalSteps"),
            _column("Seconds/step", "number", "recommendation.stepSeconds"),
            *_COMMON_COLUMNS,
        ],
        unused_status=("reward", "tokensPerSecond", "modelPath", "bottleneck", "warnings"),
    ),
}


class _WithFactories(GenerateJsonSchema):
    """A schema generator that also writes the defaults that come from factories.

    The API server fills in a nested default only where the parent exists, so a section needs a default too. It is
    written out in full, because the server checks the section's rules against it as it stands.
    """

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        if "default_factory" not in schema:
            return super().get_default_value(schema)
        if schema.get("default_factory_takes_data"):  # it depends on other fields, so the API server cannot fill it in
            return None
        value = schema["default_factory"]()  # type: ignore[call-arg]
        return value.model_dump(mode="json", exclude_none=True) if isinstance(value, BaseModel) else value


def structural_schema(model: type[BaseModel], defaults: bool = True) -> Schema:
    """A model's schema as a CRD takes it: with no references, unions or tuples."""
    root = model.model_json_schema(schema_generator=_WithFactories)
    definitions = root.pop("$defs", {})

    def convert(node: Schema, path: str) -> Schema:
        node = dict(node)
        if "anyOf" in node:
            choices = [choice for choice in node.pop("anyOf") if choice != {"type": "null"}]
            if len(choices) > 1:
                raise TypeError(f"{path}: a CRD cannot hold a union. Use optional sibling fields and a rule.")
            node = choices[0] | node
        if "$ref" in node:
            node = definitions[node.pop("$ref").rpartition("/")[2]] | node
        if "properties" in node:
            node["properties"] = {name: convert(child, f"{path}.{name}") for name, child in node["properties"].items()}
        if "prefixItems" in node:  # a tuple, whose items must be alike
            node["items"] = node.pop("prefixItems")[0]
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = convert(node[key], f"{path}[]")
        if not defaults or node.get("default") is None:
            node.pop("default", None)
        return _in_openapi_words(node)

    return convert(root, model.__name__)


def _in_openapi_words(node: Schema) -> Schema:
    for key in ("title", "propertyNames"):
        node.pop(key, None)
    if "patternProperties" in node:
        raise TypeError("a CRD cannot hold a pattern for a map's keys. Use a rule.")
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in node:
            node[bound] = node[exclusive]
            node[exclusive] = True
    is_open = isinstance(node.get("additionalProperties"), bool) and node.pop("additionalProperties")
    if is_open or not ("type" in node or "x-kubernetes-int-or-string" in node):
        node["x-kubernetes-preserve-unknown-fields"] = True
    return node


def when_fields_change(
    node: Schema, changes: Mapping[str, str], path: str = "", inherited: str = "suspended"
) -> Iterator[tuple[str, str]]:
    """Covers a spec with as few paths as possible, each with the time at which it may change."""
    for name, child in node["properties"].items():
        field = path + name
        when = changes.get(field, inherited)
        if any(other.startswith(f"{field}.") for other in changes):
            yield from when_fields_change(child, changes, f"{field}.", when)
        else:
            yield field, when


def _present(root: str, field: str) -> str:
    names = field.split(".")
    return " && ".join(f"has({'.'.join([root, *names[: end + 1]])})" for end in range(len(names)))


def _unchanged(field: str) -> str:
    # `self.?a == oldSelf.?a` would be shorter, but the API server estimates its cost as unbounded.
    has = _present("self.spec", field)
    had = _present("oldSelf.spec", field)
    return f"({has} ? {had} && self.spec.{field} == oldSelf.spec.{field} : !({had}))"


def _transition_rules(spec: Schema, changes: Mapping[str, str]) -> Iterator[Schema]:
    """The CEL rules that say which fields may change when.

    They sit on the root, since a rule on a field is skipped when the field is added or removed. The API server runs
    every rule at each write of the status too, where comparing the specs would double its work.
    No request changes both, so a changed status ends the matter.
    """
    status_write = "has(self.status) && (!has(oldSelf.status) || self.status != oldSelf.status)"
    finished = "has(oldSelf.status) && has(oldSelf.status.completionTime)"
    for when, excuses, message in (
        ("never", [], "the run folder depends on these, so create a job with another name. They can never change:"),
        (
            "suspended",
            ["oldSelf.spec.suspend", "self.spec.suspend", finished],
            "set spec.suspend to true first. These can change only while the job is suspended:",
        ),
    ):
        same = {field: _unchanged(field) for field, time in when_fields_change(spec, changes) if time == when}
        changed = (f"({test} ? '' : ' spec.{field}')" for field, test in same.items())
        yield {
            "rule": " || ".join([status_write, *excuses, " && ".join(same.values())]),
            "messageExpression": " + ".join([f"'{message}'", *changed]),
            "fieldPath": ".spec",
            "reason": "FieldValueForbidden",
        }


def crd(kind: str) -> Schema:
    """The CustomResourceDefinition of RLJob or RLProfile."""
    definition = DEFINITIONS[kind]
    spec = structural_schema(definition.spec)
    status = structural_schema(definition.status, defaults=False)
    for field in definition.unused_status:
        del status["properties"][field]
    fits = f"size(self.metadata.name) <= {definition.max_name_length} && self.metadata.name.matches('{NAME_PATTERN}')"
    name_rule = {"rule": fits, "message": f"metadata.name {definition.name_rule}"}
    schema = {
        "type": "object",
        "description": definition.manifest.__doc__,
        "required": ["spec"],
        "x-kubernetes-validations": [name_rule, *_transition_rules(spec, definition.changes)],
        "properties": {
            "apiVersion": {"type": "string", "description": f"{GROUP}/{VERSION}"},
            "kind": {"type": "string", "description": kind},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
    }
    subresources: Schema = {"status": {}}
    if "producers.replicas" in definition.changes:
        subresources["scale"] = {
            "specReplicasPath": ".spec.producers.replicas",
            "statusReplicasPath": ".status.producers",
            "labelSelectorPath": ".status.selector",
        }
    columns = [
        _column("Phase", "string", "phase"),
        *definition.columns,
        _column("Message", "string", f"{_PROGRESSING}.message", wide=True),
    ]
    return custom_resource_definition(kind, schema, columns, subresources)


def custom_resource_definition(kind: str, schema: Schema, columns: list[Schema], subresources: Schema) -> Schema:
    plural = f"{kind.lower()}s"
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": subresources,
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # The chart installs this as a template, so that it upgrades. An uninstall must not take users' jobs with it.
        "metadata": {"name": f"{plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "listKind": f"{kind}List", "plural": plural, "singular": kind.lower()},
            "versions": [version],
        },
    }
