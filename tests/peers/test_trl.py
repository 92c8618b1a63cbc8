"""`rljob import trl`, and its table of settings against the TRL that is installed."""

import dataclasses
import json

import pytest
import yaml

from rljob.core.recipe import AdvantageRecipe, KLRecipe, LossRecipe, recipe_of
from rljob.errors import UserError
from rljob.peers.trl import import_trl
from rljob.peers.trl_settings import TRL
from rljob_api.algorithm import SequenceMask
from rljob_api.job import RLJob
from support.runs import Command

LEAST = {"model_name_or_path": "org/model", "dataset_name": "org/rows", "reward_funcs": ["accuracy_reward"]}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def run(*arguments, **settings):
        (tmp_path / "grpo.yaml").write_text(json.dumps(LEAST | {"num_processes": 1} | settings))
        return import_trl(tmp_path / "grpo.yaml", arguments)

    monkeypatch.chdir(tmp_path)
    return run


def spec_of(result):
    return RLJob.model_validate(result.manifest).spec


def named(result):
    return {note.subject for note in result.notes} - {"Prompts that are text"}


@pytest.mark.slow
def test_every_setting_of_trl_is_known_with_its_default(imported):
    from trl import DatasetMixtureConfig, GRPOConfig, ModelConfig
    from trl.scripts.grpo import GRPOScriptArguments

    classes = (GRPOConfig, ModelConfig, GRPOScriptArguments, DatasetMixtureConfig)
    fields = [field for each in classes for field in dataclasses.fields(each)]
    theirs = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    ours = TRL.defaults | {name: value for name, (value, _) in TRL.lacking.items()}
    assert {name: theirs[name] for name in ours if name in theirs} == {
        name: ours[name] for name in ours if name in theirs
    }
    others = {"num_processes", "num_machines", "max_prompt_length", "warmup_ratio"}  # accelerate's, and older ones
    assert {name for name in ours.keys() - theirs.keys() if "." not in name} == others
    assert imported(**theirs | LEAST) == imported()

    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 8}
    config = GRPOConfig(use_cpu=True, bf16=False, **batch)
    training = spec_of(imported(**batch)).training
    assert training.prompts_per_step * config.num_generations == config.generation_batch_size


def test_trls_defaults_are_carried_over(imported):
    spec = spec_of(imported())
    assert recipe_of(spec).loss == LossRecipe(normalization="token", importance_level="none")
    assert (spec.training.prompts_per_step, spec.training.epochs, spec.training.seed) == (1, 3, 42)
    assert (spec.training.schedule.type, spec.producers.colocate, spec.data.eval) == ("linear", True, [])
    assert spec.rewards[0].function == "trl.rewards:accuracy_reward" and not named(imported())


def test_updates_become_steps_and_episodes_prompts(imported):
    batch = {"gradient_accumulation_steps": 2, "steps_per_generation": 8, "num_iterations": 2, "max_steps": 800}
    spec = spec_of(imported("--num_processes", "4", "--eval_strategy=steps", warmup_steps=80, eval_steps=0.5, **batch))
    training = spec.training
    assert (training.prompts_per_step, training.updates_per_step, training.passes_per_step) == (32, 4, 2)
    assert (training.steps, training.schedule.warmup_steps, spec.evaluation.every_steps) == (100, 10, 50)
    assert (spec.evaluation.samples_per_prompt, spec.evaluation.temperature, spec.consumers.gpus) == (8, 1, 4)
    assert spec_of(imported(gradient_accumulation_steps=4, steps_per_generation=2)).training.prompts_per_step == 4


PLAIN = {"normalization": "token", "importance_level": "none"}


@pytest.mark.parametrize(
    ("settings", "part", "expected"),
    [
        ({"scale_rewards": False}, "advantage", AdvantageRecipe("drgrpo")),
        ({"beta": 0.04}, "kl", KLRecipe(0.04, estimator="k2")),
        ({"beta": 0.04, "use_bias_correction_kl": False}, "kl", KLRecipe(0.04, estimator="k3")),
        ({"importance_sampling_level": "sequence", "loss_type": "grpo"}, "loss", LossRecipe(importance_level="none")),
        (
            {"importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.1, "delta": 4},
            "loss",
            LossRecipe("gspo", clip_low=0.1, clip_high=0.1, dual_clip=4, **PLAIN),
        ),
        ({"loss_type": "cispo", "num_iterations": 2}, "loss", LossRecipe("cispo", clip_low=1, clip_high=4, **PLAIN)),
        (
            {"use_vllm": True, "loss_type": "grpo"},
            "loss",
            LossRecipe(
                importance_level="sequence", importance_cap=3, sequence_mask=SequenceMask(statistic="product", high=3)
            ),
        ),
    ],
)
def test_the_algorithm_is_trls(imported, settings, part, expected):
    assert vars(recipe_of(spec_of(imported(**settings))))[part] == expected


def test_rewards_lora_and_a_mixture(imported, tmp_path):
    (tmp_path / "mine.py").write_text("def short(completions, **rest): ...")
    rewards = ["--reward_funcs", "mine.short", "get_soft_overlong_punishment", "--reward_weights", "2", "0.5"]
    mixture = [{"path": "org/a", "name": "main"}, {"path": "json", "data_files": "b.jsonl"}]
    result = imported(*rewards, "--use_peft", datasets=mixture, test_split_size=0.1, eval_strategy="steps")
    spec = spec_of(result)
    assert [(each.function, each.weight) for each in spec.rewards] == [
        ("mine:short", 2),
        ("trl.rewards:get_soft_overlong_punishment", 0.5),
    ]
    assert list(spec.code.files) == ["mine.py"] and spec.model.lora.target_modules == ["q_proj", "v_proj"]
    assert (spec.data.train[1].path, spec.data.train[1].split) == (str(tmp_path / "b.jsonl"), "train[:-10%]")
    assert spec.data.eval[0].split == "train[-10%:]"
    assert named(result) == {"lora_dropout", "test_split_size"}


def test_what_has_no_counterpart_is_named_and_machinery_is_not(imported):
    lacking = {"loss_type": "sapo", "sync_ref_model": True, "min_p": 0.1, "optim": "adafactor", "lerning_rate": 1}
    result = imported(use_liger_kernel=True, hub_token="SECRET", generation_kwargs={"typical_p": 0.5}, **lacking)
    assert named(result) == {*lacking, "generation_kwargs.typical_p"}
    assert "SECRET" not in str(result)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_name_or_path": None}, "model_name_or_path is missing"),
        ({"reward_funcs": ["accuracy"]}, "Write module.function"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 rewards"),
        ({"num_generations": 16}, "which num_generations .16. does not divide"),
        ({"learning_rate": "fast"}, "should be a number"),
        ({"datasets": ["org/a"]}, "each entry needs a path"),
    ],
)
def test_a_mistake_is_told(imported, settings, message):
    with pytest.raises(UserError, match=message):
        imported(**settings)


def test_the_command_takes_trls_options(tmp_path):
    (tmp_path / "grpo.yaml").write_text(yaml.safe_dump(LEAST) + "learning_rate: 1e-5\neval_strategy: no\n")
    done = Command(tmp_path, "import", "trl", "grpo.yaml", "--num_processes", "2").finish()
    training = yaml.safe_load(done.stdout)["spec"]["training"]
    assert (training["learningRate"], training["promptsPerStep"]) == (1e-5, 2)
