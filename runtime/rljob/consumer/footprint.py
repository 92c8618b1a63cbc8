"""What one model takes of one rank's device: its shards under the role's layout, and what a micro-batch adds."""

import math
import statistics
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from rljob.consumer.parallel.expert import padded_shape
from rljob.core.roles import POLICY, NamedModel, needs_frozen_tower
from rljob.models.logprobs import chunk_logits
from rljob.models.plans import stage_layers
from rljob.models.shape import Layer, Shape, Weight, compiles_lean, count, number_bytes
from rljob_api.job import Spec
from rljob_api.roles import VISION, Consumers

_IMBALANCE = 1.5  # under expert parallelism, the tokens that the busiest rank's experts get, over the mean


class Held(NamedTuple):
    """Some parameters on one rank, in numbers, with FSDP's padding."""

    shard: int
    gathered: int


def held(weights: Iterable[Weight], role: Consumers) -> Held:
    """What `parallelize` leaves a rank of these parameters."""
    split = role.parallelism
    shard = gathered = 0
    for weight in weights:
        shape = list(weight.shape) or [1]
        ranks = role.expert_shards if weight.is_expert else role.shards
        if weight.is_expert:
            shape = padded_shape((shape[0] // split.expert, *shape[1:]), ranks)
        else:
            if weight.tensor_dim is not None:
                shape[weight.tensor_dim] //= split.tensor
            shape[0] += -shape[0] % ranks
        gathered += math.prod(shape)
        shard += math.prod(shape) // ranks
    return Held(shard, gathered)


class Footprint:
    """One model on a rank of its fullest pipeline stage. `trained`, `frozen` and `owned` are numbers of parameters."""

    def __init__(self, spec: Spec, named: NamedModel, role: Consumers, is_compiled: bool) -> None:
        self.named = named
        self.shape = shape = Shape.of(named.model)
        self.width = number_bytes(named.model, role)
        self._role = role
        self._is_compiled = is_compiled
        self._trains_tower = spec.trains_tower and named.name == POLICY
        self._kept: dict[float, tuple[float, float]] = {}
        split = role.parallelism
        stages = map(self._stage_parts, range(split.pipeline))
        layers, ends = max(stages, key=lambda stage: held(_weights(*stage), role).shard)
        weights = _weights(layers, ends)
        trained = [each for each in weights if named.is_trained and (each.is_adapter or not named.model.lora)]
        self.layers = math.ceil(len(shape.layers) / split.pipeline)
        self._stage = held(weights, role).gathered
        self._ends = held(ends, role).gathered
        self._layer = max((held(layer.weights, role).gathered for layer in layers), default=0)
        self.trained, self._gradients = held(trained, role)
        self.frozen = held(weights, role).shard - self.trained
        self._is_sharded = self._stage > self.trained + self.frozen
        # Ranks that hold the same shard divide the work of saving and publishing it.
        self.owned = count(trained) * split.pipeline / role.ranks
        self.published = 0.0  # the bytes of this rank's part of a weight version
        if named.name == POLICY:
            self.published = self.owned * (4 if named.model.lora else self.width)
            encodes = shape.sees_images and VISION not in spec.worker_roles and needs_frozen_tower(spec)
            self.frozen += encodes * count(shape.towers)  # whole, on each rank

    def _stage_parts(self, stage: int) -> tuple[list[Layer], list[Weight]]:
        """A stage's layers, and its other parameters."""
        shape = self.shape
        stages = self._role.parallelism.pipeline
        ends = list(shape.others) if stage == stages - 1 else []
        if stage == 0:
            ends += [shape.embedding, *(shape.towers if self._trains_tower or not shape.sees_images else ())]
        if stage == stages - 1 and not self.named.has_value_head and (shape.head or stage > 0):
            ends.append(shape.head or shape.embedding)
        return [shape.layers[index] for index in stage_layers(stage, stages, len(shape.layers))], ends

    @cached_property
    def sparsity(self) -> float:
        """The parameters that FSDP gathers for each one that a token meets."""
        ranks = self._role.parallelism.expert
        weights = [weight for weight in _weights(self.shape.layers, []) if not weight.is_adapter]
        gathered = count(weights) - count(weight for weight in weights if weight.is_expert) * (1 - 1 / ranks)
        return gathered / max(1, sum(layer.active for layer in self.shape.layers))

    def gathered(self, keeps_weights: bool, keeps_gradients: bool, activations: float) -> float:
        """The bytes of the whole weights and gradients that FSDP holds."""
        role = self._role
        if not self._is_sharded and (self.width == 4 or not self.trained):  # nothing to shard or to cast
            return 0
        total: float = self.width * (self._stage if keeps_weights else self._ends + 2 * self._layer)
        if self.named.is_trained and not self.named.model.lora:  # a whole gradient is reduced in float32
            of_layers = self.width * count([self.shape.embedding]) + (self.width + 8) * self._layer
            of_ends: float = (self.width + 4) * self._ends
            if role.gpus and role.parallelism.pipeline == 1:  # they come last, in the activations' place
                of_ends -= activations
            total += max(of_layers, of_ends)
        if keeps_gradients:  # each gives way to its shard
            total += 4 * (self._gradients - self.trained)
        if self._is_sharded and not role.gpus:  # measured: malloc keeps about two of each layer's buffers
            total += 2 * self.width * self._stage
        return total

    def activations(self, recomputed_layers: int, tokens: float, keys_per_token: float) -> float:
        """The bytes of one micro-batch on its way through the model."""
        shape = self.shape
        split = self._role.parallelism
        if keys_per_token not in self._kept:  # a step's plan asks for each of its candidates
            each = [self._layer_bytes(layer, keys_per_token) for layer in shape.layers] or [0.0]
            self._kept = {keys_per_token: (max(each), statistics.fmean(each))}
        largest, mean = self._kept[keys_per_token]
        recomputed = min(recomputed_layers, self.layers)
        total = tokens * largest
        if self.named.is_trained:  # the first stage has a micro-batch in flight for each stage
            inputs = tokens * shape.hidden * self.width
            total += split.pipeline * (recomputed * inputs + (self.layers - recomputed) * tokens * mean)
        if self.named.has_value_head:
            return total
        logits = tokens / split.tensor * shape.vocabulary
        chunk = min(logits, chunk_logits(self._role.gpus > 0))
        if not self._is_compiled:
            return total + 8 * chunk
        # Only the last stage has logits, and it has fewer layers' activations by a stage's.
        keeps_logits = self.named.is_trained and recomputed < self.layers and split.pipeline == 1
        return total + self.width * (chunk + (logits if keeps_logits else chunk))

    def _layer_bytes(self, layer: Layer, keys_per_token: float) -> float:
        """What one layer keeps of one token for the backward pass."""
        shape = self.shape
        split = self._role.parallelism
        # Compiled code keeps no float32 input of a norm, and computes the activation function again.
        norms = 2 * shape.hidden * (2 * self.width + (0 if self._is_compiled else 4))
        per_unit = (3 if self._is_compiled else 4) if shape.is_gated else 2
        if self._is_compiled and compiles_lean(shape.hidden):  # it keeps neither the norms' outputs nor the MLP's last
            norms //= 2
            per_unit -= 1
        divided = 3 * layer.queries + 2 * keys_per_token * layer.keys + per_unit * layer.units
        # A token is copied for each of its experts, whose outputs are kept for the routing weights' gradient.
        routed: float = layer.routes * (2 * shape.hidden + 4 * layer.expert_units)
        if split.expert > 1:  # those outputs are also kept where the token came from
            routed = (_IMBALANCE * routed + layer.routes * shape.hidden) / split.tensor
        return norms + self.width * (divided / split.tensor + routed + 3 * layer.recurrent)


def _weights(layers: Iterable[Layer], ends: Iterable[Weight]) -> list[Weight]:
    return [*(weight for layer in layers for weight in layer.weights), *ends]
