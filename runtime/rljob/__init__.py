"""Reinforcement learning for language models as a Kubernetes workload."""

import importlib
from typing import Any

# Imported on first use, so that `import rljob` costs a user's module nothing.
_PUBLIC = {
    "Container": "rljob.containers.handle",
    "Environment": "rljob.producer.environment",
    "UserError": "rljob.errors",
    "run": "rljob.cli.api",
    "tool": "rljob.producer.function_tools",
}
__all__ = [*_PUBLIC, "stats"]


def __getattr__(name: str) -> Any:
    if name == "stats":
        return importlib.import_module("rljob.stats")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'rljob' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
