"""Writes the files that are generated from the code. With `--check`, fails if any is stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml
from dashboards import dashboard_files
from metric_reference import metric_reference
from model_reference import model_reference

from rljob_api.schema import DEFINITIONS, Schema, crd, when_fields_change
from rljob_api.transfer import transfer_crd
from rljob_operator.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "Generated from the code by `python hack/generate.py`. Do not edit."
BOUNDS = {"minimum": "≥", "maximum": "≤", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
WHEN = {"always": "At any time", "never": "Never", "suspended": "While the job is suspended"}
PROFILE = (
    "An RLProfile has the fields of an RLJob, and those below. "
    "Its `sweep` and its `producers` change only while it is suspended."
)


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def type_of(node: Schema) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "items" in node:
        return f"list of {type_of(node['items'])}"
    if "additionalProperties" in node:
        return f"map of {type_of(node['additionalProperties'])}"
    if "type" not in node:
        return "quantity" if "x-kubernetes-int-or-string" in node else "any"
    bounds = [
        f"{BOUNDS[exclusive if node.get(exclusive) else key]} {node[key]}"
        for key, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
        if key in node
    ]
    return " ".join([node.get("format", node["type"]), ", ".join(bounds)]).strip()


def rows(parent: Schema, path: str, names: list[str]) -> Iterator[str]:
    for name in names:
        node = parent["properties"][name]
        inner, suffix = (node["items"], "[]") if "items" in node else (node, "")
        is_plain = "properties" in node or node.get("default") in (None, {}, [])
        default = "" if is_plain else f"`{json.dumps(node['default'])}`"
        rules = [f"Rule: {rule['message']}." for rule in inner.get("x-kubernetes-validations", [])]
        text = " ".join([node["description"], *rules]).replace("|", "\\|")
        required = "required" if name in parent.get("required", []) else default
        yield f"| `{path}{name}` | {type_of(node)} | {required} | {text} |"
        yield from rows(inner, f"{path}{name}{suffix}.", list(inner.get("properties", [])))


def table(title: str, parent: Schema, names: list[str]) -> list[str]:
    return [
        f"## {title}",
        "",
        "| Field | Type | Default | Meaning |",
        "|---|---|---|---|",
        *rows(parent, "", names),
        "",
    ]


def spec_and_status(definition: Schema) -> tuple[Schema, Schema]:
    root = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    return root["spec"], root["status"]


def field_reference(crds: dict[str, Schema]) -> str:
    spec, status = spec_and_status(crds["RLJob"])
    sections = [name for name, node in spec["properties"].items() if "properties" in node.get("items", node)]
    lines = [f"<!-- {NOTICE} -->", "# Fields", "", "`kubectl explain rljob.spec` shows the same text.", ""]
    for name in sections:
        lines += table(f"spec.{name}", spec, [name])
    lines += table("The rest of spec", spec, [name for name in spec["properties"] if name not in sections])
    lines += ["## What may change when", "", "| When | Fields |", "|---|---|"]
    for key, words in WHEN.items():
        fields = ", ".join(
            f"`{field}`" for field, when in when_fields_change(spec, DEFINITIONS["RLJob"].changes) if when == key
        )
        lines.append(f"| {words} | {fields} |")
    lines += ["", *table("status", status, list(status["properties"]))]
    lines += ["## RLProfile", "", PROFILE, ""]
    for name, ours, jobs in zip(("spec", "status"), spec_and_status(crds["RLProfile"]), (spec, status), strict=True):
        own = [field for field, node in ours["properties"].items() if node != jobs["properties"].get(field)]
        lines += table(f"An RLProfile's {name}", ours, own)
    return "\n".join(lines)


def values_schema() -> str:
    """The operator's settings, and the values that only the chart reads."""
    schema = Settings.model_json_schema()
    text, table, items = {"type": "string"}, {"type": "object"}, {"type": "array", "items": {"type": "object"}}
    flag, auto = {"type": "boolean"}, {"enum": [True, False, "auto"]}
    texts = table | {"additionalProperties": text}

    def section(**properties: Schema) -> Schema:
        return table | {"properties": properties, "additionalProperties": False}

    switch = section(enabled=flag)
    monitoring = section(
        enabled=auto,
        prometheusNamespace=text,
        labels=texts,
        interval=text,
        alerts=section(enabled=flag, labels=texts, overrides=table, runbookUrl=text),
        dashboards=section(enabled=auto, namespace=text, labels=texts, annotations=texts),
    )
    del schema["properties"]["operatorNamespace"], schema["properties"]["containerService"]
    schema["properties"] |= {
        "image": text,
        "replicas": {"type": "integer", "minimum": 0},
        "podDisruptionBudget": section(enabled=auto),
        "imagePullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "imagePullSecrets": items,
        "resources": table,
        "nodeSelector": table,
        "tolerations": items,
        "priorityClassName": text,
        "affinity": table,
        "podAnnotations": texts,
        "podSecurityContext": table,
        "tests": section(namespace=text, spec=table),
        "crds": switch,
        "userRoles": switch,
        "admissionPolicy": switch,
        "monitoring": monitoring,
        "global": table,
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": NOTICE}
    return json.dumps(head | schema | {"additionalProperties": False}, indent=2) + "\n"


def generated_files() -> dict[Path, str]:
    crds = {kind: crd(kind) for kind in DEFINITIONS}
    files = {ROOT / "charts/rljob/values.schema.json": values_schema(), ROOT / "docs/fields.md": field_reference(crds)}
    files[ROOT / "docs/metrics.md"] = f"<!-- {NOTICE} -->\n{metric_reference()}"
    files[ROOT / "docs/models.md"] = f"<!-- {NOTICE} -->\n{model_reference()}"
    for definition in (*crds.values(), transfer_crd()):
        text = f"# {NOTICE}\n" + yaml.dump(definition, Dumper=Dumper, sort_keys=False, width=120, allow_unicode=True)
        for folder in ("crds", "charts/rljob/files/crds"):
            files[ROOT / folder / f"{definition['spec']['names']['plural']}.yaml"] = text
    return files | dashboard_files()


def main() -> None:
    stale = {path: text for path, text in generated_files().items() if not path.exists() or path.read_text() != text}
    if stale and "--check" in sys.argv:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"stale: {names}. Run `python hack/generate.py`.")
    for path, text in stale.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
