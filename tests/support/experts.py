"""Actions for `support.ranks` on a mixture's experts."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rljob.consumer.model import ShardedModel
from rljob.consumer.parallel.dims import ParallelDims, local_shard
from rljob.consumer.parallel.parallelize import parallelize
from rljob.consumer.trainer import Trainer
from rljob.core.roles import POLICY, models_of
from rljob.models.experts import fused_experts
from rljob.models.loading import empty_model


def share_of_first_rank(spec):
    """The elements that rank 0 holds, padding included, over its even share. The other ranks are made up."""
    ranks = spec.consumers.ranks
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        lm = empty_model(spec.model, torch.float32)
        total = lm.num_parameters()
        dims = ParallelDims(spec.consumers, torch.device("cpu"))
        model = ShardedModel(models_of(spec)[POLICY], lm, mock.Mock(), dims, spec.rollout)
        parallelize(model)
        return sum(local_shard(each).numel() for each in model.parameters()) * ranks / total
    finally:
        dist.destroy_process_group()


def own_experts(trainer):
    """How many of a layer's experts this rank runs, and how."""
    experts, *_ = fused_experts(trainer.policy.lm).values()
    return experts.num_experts, trainer.policy.config._experts_implementation


def start_with_a_wrong_product(trainer):
    """The notices of another trainer, whose last rank's grouped product gives its weights no gradient to speak of."""
    product = torch.nn.functional.grouped_mm
    share = float(dist.get_rank() < dist.get_world_size() - 1)

    def wrong(inputs, weights, offs):
        return product(inputs, weights * share + weights.detach() * (1 - share), offs=offs)

    with mock.patch("torch.nn.functional.grouped_mm", wrong):
        other = Trainer(trainer.spec, trainer.dims.device)
    return other.notices, own_experts(other)
