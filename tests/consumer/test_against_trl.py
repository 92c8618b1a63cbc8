"""Where TRL has the same loss, its GRPOTrainer gives the same gradient on the same batch."""

from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK
from support.ranks import assert_close, make_groups, run, save, saved_tensors, train
from support.tiny import make_spec

CASES = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "drgrpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


def trl_gradients(folder, reference, groups, settings, scratch):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM

    with mock.patch("trl.import_utils.is_vllm_available", return_value=False):  # importing it takes longer than this
        from trl import GRPOConfig, GRPOTrainer

    settings = settings | {
        "beta": 0.1,
        "use_bias_correction_kl": False,
        "temperature": 0.7,
        "max_completion_length": 20,
    }
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "num_generations": 4}
    rows = Dataset.from_list([{"prompt": "unused"}])
    trainer = GRPOTrainer(folder, lambda completions, **_: [], GRPOConfig(str(scratch), **settings), rows)
    trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(reference).state_dict())
    trainer.current_gradient_accumulation_steps = 1

    pairs = [(group, episode) for group in groups for episode in group.episodes]

    def padded(rows, side="right"):
        return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True, padding_side=side)

    rewards = torch.tensor([[episode.reward for episode in group.episodes] for group in groups], dtype=torch.float64)
    scale = 1 if settings.get("scale_rewards") == "none" else rewards.std(1, keepdim=True) + 1e-6
    inputs = {
        "prompt_ids": padded([group.prompt_tokens for group, _ in pairs], "left"),
        "prompt_mask": padded([np.ones_like(group.prompt_tokens) for group, _ in pairs], "left"),
        "completion_ids": padded([episode.tokens for _, episode in pairs]),
        "completion_mask": padded([np.ones_like(episode.tokens) for _, episode in pairs]),
        "tool_mask": padded([episode.column(LOSS_MASK) for _, episode in pairs]),
        "advantages": ((rewards - rewards.mean(1, keepdim=True)) / scale).flatten().float(),
    }
    tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    with torch.no_grad():
        own, inputs["ref_per_token_logps"] = (
            trainer._get_per_token_logps_and_entropies(model, tokens, mask, inputs["tool_mask"].shape[1])[0]
            for model in (trainer.model, trainer.ref_model)
        )
    for (_, episode), logprobs in zip(pairs, own, strict=True):  # as if the trainer's weights had sampled them
        episode.nodes[0].columns[ENGINE_LOGPROBS] = logprobs[: len(episode.tokens)].numpy()
    trainer.model.train()
    trainer._compute_loss(trainer.model, inputs | {"num_items_in_batch": inputs["tool_mask"].sum()}).backward()
    return {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


@pytest.mark.parametrize("preset", CASES)
def test_same_gradient(model, tmp_path, missing, preset):
    if not find_spec("trl"):
        missing("TRL", "run `make setup`")
    groups = make_groups()
    with torch.compiler.set_stance("force_eager"):  # TRL would compile its head
        expected = trl_gradients(model("llama"), model("near"), groups, CASES[preset], tmp_path / "trl")
    spec = make_spec(
        model("llama"),
        algorithm={"name": preset, "kl": {"coefficient": 0.1}, "lengthPenalty": {"factor": 0}},
        reference={"model": {"name": model("near")}},
        rollout={"temperature": 0.7, "maxNewTokens": 20},
        training={"updatesPerStep": 1, "optimizer": {"maxGradNorm": 0, "betas": [0, 0]}},
    )
    run(spec, (train, groups), (save, tmp_path / "shards"))
    assert_close(saved_tensors(tmp_path / "shards", suffix="/exp_avg"), expected)
