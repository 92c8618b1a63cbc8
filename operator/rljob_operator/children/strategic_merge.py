"""Kubernetes' strategic merge patch, for a pod template. The Python client has none."""

from typing import Any

from rljob_operator.kube.kinds import Body

# Lists that are merged by a key of their items. Any other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "resourceClaims": "name",
    "claims": "name",  # kubectl replaces this one, but a role's own claims must stay beside its pool's
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}


def merge(base: Body, patch: Body, path: str) -> Body:
    """A patched copy of `base`. Raises ValueError, with `path` in it, for a patch of the wrong shape."""
    directive = patch.get("$patch")
    if directive == "delete":
        return {}
    merged = {} if directive == "replace" else dict(base)
    if "$retainKeys" in patch:
        merged = {key: value for key, value in merged.items() if key in patch["$retainKeys"]}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif not key.startswith("$"):
            merged[key] = _merge_value(merged.get(key), value, key, f"{path}.{key}")
    return merged


def _merge_value(old: Any, new: Any, key: str, path: str) -> Any:
    if isinstance(old, dict | list) and type(new) is not type(old):
        raise ValueError(f"{path} must be {'a list' if isinstance(old, list) else 'an object'}")
    if isinstance(new, dict):
        return merge(old if isinstance(old, dict) else {}, new, path)
    if isinstance(new, list) and key in _MERGE_KEYS:
        return _merge_list(old or [], new, _MERGE_KEYS[key], path)
    return new


def _merge_list(base: list[Body], patch: list[Any], key: str, path: str) -> list[Body]:
    """New items go last, where kubectl puts them first: KubeRay takes the first container for Ray's."""
    replace = {"$patch": "replace"}
    items = {} if replace in patch else {item[key]: item for item in base}
    for item in patch:
        if item == replace:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ValueError(f"each item of {path} needs a {key}")
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            items[item[key]] = merge(items.get(item[key], {}), item, f"{path}[{item[key]}]")
    return list(items.values())
