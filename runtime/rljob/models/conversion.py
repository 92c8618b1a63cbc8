"""The only use of transformers' loader internals: it translates between a model's tensors and its checkpoint's.

They differ where transformers renames or merges tensors as it loads them, as with a mixture's experts.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping


class StoredPart(NamedTuple):
    """A checkpoint's tensor that is one of the model's, or a part of one."""

    key: str
    pattern: str | None  # of the converter that merges it with others, if one does


class Conversion:
    """How one checkpoint's keys map to an empty model's tensors. The model remembers it, for `to_checkpoint`."""

    def __init__(self, empty: PreTrainedModel, keys: Iterable[str]) -> None:
        self._empty = empty
        rules = get_model_conversion_mapping(empty)
        renamings = [rule for rule in rules if isinstance(rule, loader.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loader.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        state = empty.state_dict(keep_vars=True)
        self.sources: dict[str, list[StoredPart]] = {}  # by the model's name for the tensor
        for key in sorted(keys, key=loader.dot_natural_key):
            name, pattern = loader.rename_source_key(key, renamings, converters, empty.base_model_prefix, state)
            if name in state:
                self.sources.setdefault(name, []).append(StoredPart(key, pattern))
            elif key in state:
                self.sources.setdefault(key, []).append(StoredPart(key, None))
        self.keys = {part.key for parts in self.sources.values() for part in parts}  # those that the model holds
        empty._weight_conversions = [rule for rule in rules if rule.was_used()]

    def from_checkpoint(self, name: str, stored: Mapping[StoredPart, Tensor]) -> Tensor:
        """One of the model's tensors, made of its stored parts."""
        first = next(iter(stored))
        if first.pattern is None:
            return stored[first]
        converter = deepcopy(self._converters[first.pattern])
        for part, tensor in stored.items():
            converter.add_tensor(name, part.key, part.pattern, tensor)
        merged = converter.convert(name, model=self._empty, config=self._empty.config)[name]
        return merged[0] if isinstance(merged, list) else merged


def to_checkpoint(model: PreTrainedModel, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """One of the model's tensors, under its checkpoint's names and in that layout. They may be views."""
    if model._weight_conversions == []:
        return {name: tensor}
    return loader.revert_weight_conversion(model, {name: tensor})
