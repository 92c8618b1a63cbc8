"""Routing replay, from the engine to the gradient."""

import numpy as np
import pytest
import torch

from rljob import usercode
from rljob.core.episode import ROOT, ROUTED_EXPERTS
from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.producer.engines.vllm.launch import check_vllm_arguments
from support.compiling import compile_with
from support.oracle import Oracle
from support.ranks import (
    assert_close,
    layout,
    make_groups,
    merged,
    run,
    save,
    saved_tensors,
    train,
    use_plain_rows,
    with_model,
    with_trees,
)
from support.tiny import make_spec, write_model
from support.user_modules import own_modules  # noqa: F401
from support.weight_versions import first_group

MIXTURES = ["mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss", "glm4_moe", "deepseek_v3"]
ASKS_AGAIN = "class Again:\n    def step(self, text):\n        return 'Again?', len(text) / 10, False\n"


@pytest.mark.parametrize(
    "family", [each if each == "deepseek_v3" else pytest.param(each, marks=pytest.mark.nightly) for each in MIXTURES]
)
async def test_the_trainer_gets_each_tokens_own_experts(model, family, tmp_path):
    """With the same weights, an expert that reached another token or layer would differ from the router's choice."""
    (tmp_path / "again.py").write_text(ASKS_AGAIN)
    usercode.search([str(tmp_path)])
    agent = {"environment": {"class": "again:Again"}, "maxTurns": 3}
    rollout = {"replayRouting": True, "maxNewTokens": 40, "stop": list("abcdefghijklmnop")}
    spec = make_spec(model(family), rollout=rollout, agent=agent)
    group = await first_group(spec, 256)
    assert max(len(each.nodes) for each in group.episodes) == 3 and group.prompt_routing.dtype == np.uint8
    (stats,) = run(spec, (train, [group]))
    assert merged(stats)["router/differing"] == 0 and merged(stats)["logprob_gap/max"] < 1e-3


def experts_of(tokens, layer):
    """A made-up routing, [tokens, 2], which no router would choose."""
    first = (np.asarray(tokens) + layer) % 4
    return np.stack([first, (first + 1 + np.asarray(tokens) % 3) % 4], axis=-1)


def with_routing(groups):
    def column(before):
        return np.stack([experts_of(before, layer) for layer in range(2)], axis=1).astype(np.uint8)

    for group in groups:
        group.prompt_routing = column([0, *group.prompt_tokens[:-1]])
        for episode in group.episodes:
            for node in episode.nodes:
                above = group.prompt_tokens if node.parent == ROOT else episode.nodes[node.parent].tokens
                node.columns[ROUTED_EXPERTS] = column([above[-1], *node.tokens[:-1]])
    return groups


def route_likewise(mixtral):
    """Mixtral's weights for two experts are the softmax of their two logits."""
    read = []
    mixtral.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0]))
    for index, layer in enumerate(mixtral.model.layers):

        def route(router, inputs, outputs, index=index):
            chosen = torch.tensor(experts_of(read[-1], index))
            return outputs[0], outputs[0].gather(1, chosen).softmax(-1), chosen

        layer.mlp.gate.register_forward_hook(route)


@pytest.mark.parametrize(
    ("split", "before"),
    [
        ({}, []),
        ({}, [(use_plain_rows,)]),
        pytest.param({"sequence": 2, "pipeline": 2}, [], marks=pytest.mark.slow),
        pytest.param({"data": 2, "tensor": 2}, [], marks=pytest.mark.nightly),
        pytest.param({"tensor": 2, "expert": 2}, [], marks=pytest.mark.nightly),
        pytest.param({"data": 2, "expert": 2}, [(compile_with, "aot_eager")], marks=pytest.mark.nightly),
    ],
    ids=["packed", "rows", "sequence-pipeline", "data-tensor", "tensor-expert", "expert-compiled"],
)
def test_the_gradient_is_that_of_the_replayed_experts(model, tmp_path, split, before):
    training = {"maxTokensPerMicrobatch": 48, "activationCheckpointing": True}
    sections = {"consumers": layout(**split), "training": training, "algorithm": {"kl": {"coefficient": 0.1}}}
    spec = make_spec(model("mixtral"), rollout={"replayRouting": True}, **sections)
    groups = with_routing(with_trees(make_groups()))
    *_, stats, _ = run(spec, *before, (train, groups), (save, tmp_path))
    oracle = Oracle(spec)
    route_likewise(oracle.policy)  # and not the reference
    oracle.step(groups)
    assert_close(saved_tensors(tmp_path, "policy", "/exp_avg"), oracle.momentum())
    assert merged(stats)["router/differing"] == pytest.approx(5 / 6, abs=0.1)  # six pairs of four experts


def test_replay_is_refused_where_it_cannot_work(model):
    with pytest.raises(UserError, match="has no experts"):
        check_trainable(make_spec(model("llama"), rollout={"replayRouting": True}))
    with pytest.raises(UserError, match="cannot return on a CPU"):
        check_vllm_arguments(make_spec(rollout={"replayRouting": True}))


@pytest.mark.parametrize("overrides", [{}, {"router_aux_loss_coef": 0.3}], ids=["off", "asked"])
def test_the_balancing_loss_is_added_only_if_the_job_asks(tmp_path, tmp_path_factory, overrides):
    config = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
    spec = make_spec(write_model(tmp_path_factory.mktemp("model"), "qwen3_moe", router_aux_loss_coef=0.1, **config))
    spec = with_model(spec, configOverrides=overrides)
    groups = make_groups()
    stats, _ = run(spec, (train, groups), (save, tmp_path))
    oracle = Oracle(spec)
    oracle.step(groups)
    assert_close(saved_tensors(tmp_path, "policy", "/exp_avg"), oracle.momentum())
    assert ("router/imbalance" in merged(stats)) == bool(overrides)
