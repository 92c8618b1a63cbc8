"""`rljob import trl`: the RLJob that trains as `trl grpo --config CONFIG.yaml` does.

TRL counts optimiser updates where we count steps, and episodes where we count prompts.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.peers.code import Modules
from rljob.peers.settings import (
    Fields,
    Imported,
    Settings,
    flattened,
    local_path,
    overlaid,
    read_mapping,
    truncated_sampling,
)
from rljob.peers.trl_settings import TRL
from rljob_api import manifest_yaml

_MIXTURE_NAME = re.compile(r"moe|mixtral|gpt-oss|\ba\d+(\.\d+)?b\b", re.IGNORECASE)

_OWN_REWARDS = {
    "accuracy_reward": None,
    "reasoning_accuracy_reward": None,
    "think_format_reward": None,
    "get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256},  # as TRL's script has it
}
_NORMALIZATIONS = {"dapo": "token", "cispo": "token", "bnpo": "token", "grpo": "episode", "dr_grpo": "constant"}
_DECAYS = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


@dataclass(frozen=True)
class _Step:
    """What is made of one batch of generations."""

    prompts: int
    mini_batches: int
    passes: int

    @property
    def updates(self) -> int:
        return self.mini_batches * self.passes


def import_trl(config: Path, arguments: Sequence[str] = ()) -> Imported:
    """`arguments` override the file, as on TRL's command line. Paths start at the current folder."""
    settings = Settings(TRL, _overridden(flattened(read_mapping(config)), arguments))
    modules = Modules()
    step = _step(settings)
    data = _data(settings)
    name = settings.text("run_name") or Path(settings.text("output_dir")).name or config.stem
    spec = {
        "model": _model(settings),
        "data": data,
        "rewards": _rewards(settings, modules),
        "algorithm": _algorithm(settings, step),
        "rollout": _rollout(settings),
        "training": _training(settings, step),
        "evaluation": _evaluation(settings, step) if data["eval"] else None,
        "checkpoint": _checkpoint(settings, step),
        "tracking": _tracking(settings),
        **_roles(settings),
        "code": {"files": modules.files},
    }
    return settings.imported(name, spec)


def _overridden(written: dict[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """The settings with each `--name VALUE...`, `--name=VALUE` and `--flag` laid over them."""
    given: list[tuple[str, list[str]]] = []
    for word in arguments:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            given.append((name.replace("-", "_"), [value] if equals else []))
        elif given:
            given[-1][1].append(word)
        else:
            raise UserError(f"{word[:100]!r} is not an option. Override a setting as in --num_processes 8.")
    for name, words in given:
        # `no` is a word here, as in `--eval_strategy no`.
        values = [word if word == "no" else next(iter(manifest_yaml.parse(word, f"--{name}")), None) for word in words]
        written = overlaid(written, name, values[0] if len(values) == 1 else values or True)
    return written


def _step(settings: Settings) -> _Step:
    samples = settings.size("num_generations")
    micro_batch = settings.size("per_device_train_batch_size") * settings.size("num_processes")
    if not settings.is_written("num_processes"):
        settings.note("num_processes", "taken to be 1, and the batch grows with it. Add --num_processes N for N GPUs.")
    update = micro_batch * settings.size("gradient_accumulation_steps")
    generation = (
        settings.count("generation_batch_size") or micro_batch * settings.count("steps_per_generation") or update
    )
    if generation % samples:
        raise UserError(
            f"A batch of generations has {generation} episodes, which num_generations ({samples}) does not divide. "
            "Check per_device_train_batch_size, gradient_accumulation_steps and --num_processes."
        )
    passes = settings.size("num_iterations")
    if passes == 1 and update % generation == 0:  # the weights stay as they are between these generations
        generation = update
    prompts = generation // samples
    mini_batches = min(max(1, generation // update), prompts)
    if mini_batches * update != generation:
        settings.note(
            "gradient_accumulation_steps",
            f"an update of {update} episodes has no counterpart, since mini-batches are equal and hold whole groups. "
            f"A step's {generation} episodes make {mini_batches}.",
        )
    return _Step(prompts, mini_batches, passes)


def _in_steps(settings: Settings, key: str, step: _Step) -> int | None:
    """A number of TRL's updates, as our steps."""
    updates = settings.number(key)
    if 0 < updates < 1:  # a share of the run
        updates = math.ceil(updates * settings.count("max_steps"))
        if not updates:
            settings.note(key, "a share of the run has no counterpart, unless max_steps is set. It is left out.")
    return math.ceil(updates / step.updates) if updates > 0 else None


def _model(settings: Settings) -> Fields:
    if not (name := settings.text("model_name_or_path")):
        raise UserError("model_name_or_path is missing. Add it to the config, or give --model_name_or_path NAME.")
    return {
        "name": local_path(name, may_be_on_hub=True),
        "revision": settings.text("model_revision") or None,
        "dtype": "float32" if settings.is_written("bf16") and not settings.flag("bf16") else None,
        "trustRemoteCode": settings.flag("trust_remote_code") or None,
        "chatTemplateArgs": settings.section("chat_template_kwargs") or None,
        "configOverrides": _router_loss(settings, name),
        "lora": _lora(settings) if settings.flag("use_peft") else None,
    }


def _router_loss(settings: Settings, model: str) -> Fields | None:
    """Unless it is told a weight, TRL takes the one in the model's config, which we leave out."""
    if settings.is_written("router_aux_loss_coef"):
        return {"router_aux_loss_coef": settings.number("router_aux_loss_coef")}
    if _MIXTURE_NAME.search(model):
        settings.note(
            "The load-balancing loss",
            "TRL adds that of the model's config. For the same, set its router_aux_loss_coef in model.configOverrides.",
        )
    return None


def _lora(settings: Settings) -> Fields:
    if dropout := settings.number("lora_dropout"):
        settings.note("lora_dropout", f"{dropout} has no counterpart. The adapter has no dropout.")
    rank = settings.size("lora_r")
    targets = settings.items("lora_target_modules") or ["q_proj", "v_proj"]  # peft's choice for most families
    return {
        "rank": rank,
        "alpha": settings.number("lora_alpha") * (math.sqrt(rank) if settings.flag("use_rslora") else 1),
        "targetModules": None if targets == ["all-linear"] else targets,
        "targetParameters": settings.items("lora_target_parameters") or None,
    }


def _data(settings: Settings) -> Fields:
    evaluates = settings.value("eval_strategy") not in ("no", False)  # YAML reads a bare `no` as false
    if mixture := settings.items("datasets"):
        train = [_mixed_source(settings, entry) for entry in mixture]
        evaluation = _held_out(settings, train)
    elif name := settings.text("dataset_name"):
        source = {"path": local_path(name, may_be_on_hub=True), "subset": settings.text("dataset_config") or None}
        train = [source | {"split": settings.text("dataset_train_split")}]
        evaluation = [source | {"name": "eval", "split": settings.text("dataset_test_split")}]
    else:
        raise UserError("dataset_name is missing. Add it or datasets to the config, or give --dataset_name NAME.")
    settings.note(
        "Prompts that are text",
        "each becomes a user's message in the chat template, where TRL continues the bare text. Prompts that are "
        "messages are the same in both.",
    )
    prompt_tokens = settings.count("max_prompt_length")
    return {
        "train": train,
        "eval": (evaluates and evaluation) or None,
        "maxPromptTokens": prompt_tokens or None,
        "truncation": "left" if prompt_tokens else None,
        "shuffle": settings.flag("shuffle_dataset"),
        "keepEvalPrompts": True,
    }


def _mixed_source(settings: Settings, entry: Any) -> Fields:
    """One entry of `datasets`."""
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise UserError("datasets: each entry needs a path, as in {path: trl-lib/DeepMath-103K}.")
    files = entry.get("data_files")
    is_one_file = entry["path"] in ("json", "csv", "parquet") and isinstance(files, str)
    carried = {"path", "name", "split", "fraction", "columns", *(["data_files"] if is_one_file else [])}
    for key in sorted(key for key in entry.keys() - carried if entry[key] is not None):
        settings.note(f"datasets[].{key}", "no counterpart. Name the files themselves in data.train[].path.")
    if entry.get("fraction") is not None:
        settings.note(
            "datasets[].fraction", "it becomes a weight, so a small set is repeated, and no large one is cut."
        )
    return {
        "path": local_path(str(files)) if is_one_file else local_path(entry["path"], may_be_on_hub=True),
        "subset": entry.get("name"),
        "split": entry.get("split", "train"),
        "weight": entry.get("fraction"),
    }


def _held_out(settings: Settings, train: list[Fields]) -> list[Fields]:
    """The evaluation sets for `test_split_size`, which are taken from the training sources."""
    if not (size := settings.number("test_split_size")):
        return []
    settings.note("test_split_size", "the last rows of each set are held out, and not a random sample.")
    last = f"-{math.ceil(size * 100)}%" if size < 1 else f"-{math.ceil(size / len(train))}"
    sets = [source | {"split": f"{source['split']}[{last}:]", "weight": None} for source in train]
    for source in train:
        source["split"] += f"[:{last}]"
    return sets


def _rewards(settings: Settings, modules: Modules) -> list[Fields]:
    rewards: list[Fields] = []
    if judge := settings.text("reward_model_name_or_path"):
        rewards.append({"type": "model", "model": {"name": local_path(judge, may_be_on_hub=True)}})
    for name in map(str, settings.items("reward_funcs")):
        module, _, function = name.rpartition(".")
        if not module and name not in _OWN_REWARDS:
            raise UserError(f"reward_funcs has {name!r}. Write module.function, or one of {', '.join(_OWN_REWARDS)}.")
        if module:
            modules.add_module(module)
        reference = f"{module or 'trl.rewards'}:{function}"
        rewards.append({"type": "python", "function": reference, "args": _OWN_REWARDS.get(name)})
    if not rewards:
        raise UserError("reward_funcs is missing. Add it to the config, or give --reward_funcs module.function.")
    weights = settings.items("reward_weights") or [None] * len(rewards)
    if len(weights) != len(rewards):
        raise UserError(f"reward_weights has {len(weights)} weights for {len(rewards)} rewards. Give one for each.")
    return [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]


def _algorithm(settings: Settings, step: _Step) -> Fields:
    scaling = settings.value("scale_rewards")
    if scaling not in ("group", True, "none", False):
        settings.note(
            "scale_rewards", "advantages are whitened over the step's tokens, in place of its rewards' scale."
        )
    advantage = {"type": "drgrpo", "whiten": None if scaling in ("none", False) else True}
    # The bias correction gives k3 the gradient of k2, times the probability ratio.
    is_corrected = settings.flag("use_bias_correction_kl")
    beta = settings.number("beta")
    if beta and is_corrected and step.updates > 1:
        settings.note("use_bias_correction_kl", "k2 has its gradient, but for the ratio in a step's later updates.")
    return {
        "name": "grpo",
        "advantage": None if scaling in ("group", True) else advantage,
        "loss": _loss(settings, step) | _correction(settings),
        "kl": {"coefficient": beta, "estimator": "k2" if is_corrected else "k3"} if beta else None,
    }


def _loss(settings: Settings, step: _Step) -> Fields:
    kind = settings.text("loss_type")
    if kind == "bnpo":
        settings.note("loss_type", "the mean is over a whole mini-batch's tokens, as with dapo.")
    loss = {
        "normalization": settings.choice("loss_type", _NORMALIZATIONS, "dapo"),
        "entropyBonus": settings.number("entropy_coef") or None,
        "maskCutOff": settings.flag("mask_truncated_completions") or None,
        "offPolicyMask": settings.number("off_policy_mask_threshold") or None,
    }
    surrogate = settings.choice("importance_sampling_level", {"token": "ppo", "sequence": "gspo"}, "token")
    if step.updates == 1:  # every ratio is 1, so no clip acts, and the three losses have one gradient
        return loss
    if kind == "cispo":
        if surrogate == "gspo":
            settings.note("importance_sampling_level", "cispo's ratio is each token's own.")
        return {"type": "cispo", "clipLow": 1, "clipHigh": (settings.number("epsilon_high") or 5) - 1} | loss
    low = settings.number("epsilon")
    high = settings.number("epsilon_high") if settings.is_written("epsilon_high") else low
    return {"type": surrogate, "clipLow": low, "clipHigh": high, "dualClip": settings.number("delta") or None} | loss


def _corrects_mismatch(settings: Settings) -> bool:
    return settings.flag("use_vllm") and settings.flag("vllm_importance_sampling_correction")


def _correction(settings: Settings) -> Fields:
    """The importance weight and its mask, which TRL has only with vLLM."""
    if not _corrects_mismatch(settings):
        return {"importanceLevel": "none"}
    modes = {f"{level}_{rule}": (level, rule) for level in ("token", "sequence") for rule in ("mask", "truncate")}
    level, rule = settings.choice("vllm_importance_sampling_mode", modes, "sequence_mask")
    low = settings.number("vllm_importance_sampling_clip_min")
    high = (
        settings.number("vllm_importance_sampling_cap") or settings.number("vllm_importance_sampling_clip_max") or 1e9
    )
    fields: Fields = {"importanceLevel": level, "importanceCap": high}
    if rule == "truncate":
        if low:
            settings.note("vllm_importance_sampling_clip_min", "no counterpart. A weight is truncated only from above.")
        return fields
    band = {"low": low, "high": high}
    return fields | ({"tokenMask": band} if level == "token" else {"sequenceMask": {"statistic": "product"} | band})


def _rollout(settings: Settings) -> Fields:
    truncated = truncated_sampling(settings)
    if any(truncated.values()) and not _corrects_mismatch(settings):
        settings.note("Truncated sampling", "the trainer normalises over the kept tokens, and TRL's here over all.")
    return {
        "samplesPerPrompt": settings.size("num_generations"),
        "maxNewTokens": settings.size("max_completion_length"),
        "maxEpisodeTokens": (settings.flag("use_vllm") and settings.count("vllm_max_model_length")) or None,
        "temperature": settings.number("temperature"),
        **truncated,
        "maxStaleness": 0,
    }


def _training(settings: Settings, step: _Step) -> Fields:
    steps = _in_steps(settings, "max_steps", step)
    if steps and settings.count("max_steps") % step.updates:
        settings.note("max_steps", f"a step has {step.updates} updates, so the job makes {steps * step.updates}.")
    epochs = settings.number("num_train_epochs")
    if not steps and epochs % 1:
        settings.note("num_train_epochs", f"rounded up to {math.ceil(epochs)}. For part of one, set training.steps.")
    if settings.text("optim") not in ("adamw_torch", "adamw_torch_fused"):
        settings.note("optim", f"{settings.text('optim')} has no counterpart. The optimiser is AdamW.")
    recomputes = "gradient_checkpointing"
    return {
        "steps": steps,
        "epochs": None if steps else math.ceil(epochs),
        "promptsPerStep": step.prompts,
        "updatesPerStep": step.mini_batches,
        "passesPerStep": step.passes if step.passes > 1 else None,
        "learningRate": settings.number("learning_rate"),
        "schedule": _schedule(settings, step),
        "optimizer": {
            "weightDecay": settings.number("weight_decay"),
            "betas": [settings.number("adam_beta1"), settings.number("adam_beta2")],
            "maxGradNorm": settings.number("max_grad_norm"),
        },
        "activationCheckpointing": settings.flag(recomputes) if settings.is_written(recomputes) else None,
        "seed": settings.count("seed"),
    }


def _schedule(settings: Settings, step: _Step) -> Fields:
    kind = settings.text("lr_scheduler_type")
    warmup = 0 if kind == "constant" else settings.number("warmup_steps") or settings.number("warmup_ratio")
    least = settings.number("lr_scheduler_kwargs.min_lr") / (settings.number("learning_rate") or 1)
    least = least or settings.number("lr_scheduler_kwargs.min_lr_rate")
    return {
        "type": settings.choice("lr_scheduler_type", _DECAYS, "linear"),
        "warmupSteps": math.ceil(warmup / step.updates) if warmup >= 1 else None,
        "warmupRatio": warmup if 0 < warmup < 1 else None,
        "minRatio": (kind == "cosine_with_min_lr" and least) or None,
    }


def _evaluation(settings: Settings, step: _Step) -> Fields:
    """TRL evaluates as it samples in training."""
    every = "eval_steps" if settings.is_written("eval_steps") else "logging_steps"
    by_steps = settings.text("eval_strategy") == "steps"
    if not by_steps:
        settings.note("eval_strategy", "evaluation goes by steps. Set evaluation.everySteps to those of an epoch.")
    return {
        "everySteps": _in_steps(settings, every, step) if by_steps else None,
        "beforeTraining": settings.flag("eval_on_start"),
        "samplesPerPrompt": settings.count("num_generations_eval") or settings.size("num_generations"),
        "temperature": settings.number("temperature"),
        **truncated_sampling(settings),
    }


def _checkpoint(settings: Settings, step: _Step) -> Fields:
    """Unless it is told a number, TRL keeps every checkpoint. Here the model of each is kept."""
    strategy = settings.value("save_strategy")
    if strategy not in ("steps", "no", False):
        settings.note("save_strategy", f"{strategy} has no counterpart. Checkpoints go by steps and by the clock.")
    every = _in_steps(settings, "save_steps", step) if strategy == "steps" else None
    keep = settings.count("save_total_limit") or None
    return {"everySteps": every, "keep": keep, "exportEverySteps": None if keep else every}


def _tracking(settings: Settings) -> Fields:
    loggers = settings.items("report_to")
    for logger in loggers:
        if logger not in ("none", "wandb", "tensorboard"):
            settings.note("report_to", f"{logger} has no counterpart. Every stat is in metrics.jsonl.")
    wandb = {"project": "huggingface", "name": settings.text("run_name") or None}
    return {"wandb": wandb if "wandb" in loggers else None, "tensorboard": {} if "tensorboard" in loggers else None}


def _roles(settings: Settings) -> Fields:
    processes = settings.size("num_processes")
    machines = settings.size("num_machines")
    if processes % machines:
        raise UserError(f"num_processes is {processes}, which num_machines ({machines}) does not divide.")
    on_cpus = settings.flag("use_cpu")
    consumers = {"replicas": processes} if on_cpus else {"replicas": machines, "gpus": processes // machines}
    if settings.flag("use_vllm") and settings.text("vllm_mode") == "server":
        settings.note("vllm_mode", "the server becomes one producer with one GPU. Size it under producers.")
        return {"producers": {"replicas": 1, "gpus": 0 if on_cpus else 1}, "consumers": consumers}
    tensor = settings.size("vllm_tensor_parallel_size") if settings.flag("use_vllm") else 1
    producers = {"colocate": True, "parallelism": {"tensor": tensor if tensor > 1 else None}}
    return {"producers": producers, "consumers": consumers}
