"""`rljob import verl`: the RLJob that trains as `verl.trainer.main_ppo` does with the same command line."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.peers import hydra
from rljob.peers.code import Modules
from rljob.peers.settings import Fields, Imported, Settings, local_path, truncated_sampling
from rljob.peers.verl_algorithm import algorithm_of, critic_of
from rljob.peers.verl_rewards import agent_of, reward_of
from rljob.peers.verl_settings import ACTOR, CONFIG_NAMES, MODEL, ROLLOUT, SYNONYMS, VERL
from rljob_api.data import distinct_names


def import_verl(arguments: Sequence[str]) -> Imported:
    """`arguments` are all that follows the trainer's name. Paths start at the current folder."""
    written = hydra.resolved(hydra.compose(arguments, CONFIG_NAMES), VERL.defaults)
    settings = Settings(VERL, {_usual_name(key): value for key, value in written.items()})
    modules = Modules()
    prompt_tokens = settings.count(f"{ROLLOUT}.prompt_length") or settings.size("data.max_prompt_length")
    new_tokens = settings.count(f"{ROLLOUT}.response_length") or settings.size("data.max_response_length")
    data = _data(settings, prompt_tokens)
    training = _training(settings)
    updates = training["updatesPerStep"] * (training["passesPerStep"] or 1)
    algorithm = algorithm_of(settings, updates, new_tokens)
    model = _model(settings)
    spec = {
        "model": model,
        "visionEncoder": _vision_encoder(settings, model) if data["imagesField"] else None,
        "data": data,
        "rewards": [reward_of(settings, modules)],
        "agent": agent_of(settings, modules, new_tokens),
        "algorithm": algorithm,
        "critic": critic_of(settings, updates) if algorithm["name"] == "ppo" else None,
        "rollout": _rollout(settings, prompt_tokens, new_tokens),
        "training": training,
        "evaluation": _evaluation(settings) if data["eval"] else None,
        "checkpoint": _checkpoint(settings),
        "tracking": _tracking(settings),
        **_roles(settings),
        "code": {"files": modules.files},
    }
    return settings.imported(settings.text("trainer.experiment_name"), spec)


def _usual_name(key: str) -> str:
    return next((usual + key.removeprefix(other) for other, usual in SYNONYMS.items() if key.startswith(other)), key)


def _model(settings: Settings) -> Fields:
    if not settings.text(f"{MODEL}.path"):
        raise UserError(f"{MODEL}.path is empty. Name the model's folder or its hub id.")
    name = local_path(settings.text(f"{MODEL}.path"), may_be_on_hub=True)
    overrides = settings.section(f"{MODEL}.override_config")
    overrides.pop("attn_implementation", None)  # which chooses a kernel
    is_trusted = settings.flag(f"{MODEL}.trust_remote_code") or settings.flag("data.trust_remote_code")
    return {
        "name": name,
        "dtype": settings.choice(f"{ROLLOUT}.dtype", {"bfloat16": None, "float32": "float32"}, "bfloat16"),
        "trustRemoteCode": is_trusted or None,
        "chatTemplate": settings.text(f"{MODEL}.custom_chat_template") or None,
        "chatTemplateArgs": settings.section("data.apply_chat_template_kwargs") or None,
        "configOverrides": overrides or None,
        "lora": _lora(settings),
    }


def _vision_encoder(settings: Settings, model: Fields) -> Fields | None:
    key = f"{ACTOR}.freeze_vision_tower"
    if settings.flag(key):
        return None
    if model["lora"]:
        settings.note(key, "it is off, but under LoRA the vision tower stays frozen here.")
        return None
    return {"train": True}


def _lora(settings: Settings) -> Fields | None:
    if adapter := settings.text(f"{MODEL}.lora_adapter_path"):
        return {"path": local_path(adapter, may_be_on_hub=True)}
    if not (rank := settings.count(f"{MODEL}.lora_rank")):
        return None
    targets = settings.items(f"{MODEL}.target_modules")
    return {
        "rank": rank,
        "alpha": settings.number(f"{MODEL}.lora_alpha"),
        "targetModules": None if targets == ["all-linear"] else targets,
        "targetParameters": settings.items(f"{MODEL}.target_parameters") or None,
    }


def _data(settings: Settings, prompt_tokens: int) -> Fields:
    train = _sources(settings, "data.train_files", "data.train_max_samples")
    if not train:
        raise UserError("data.train_files is empty. Name a file, or a list of them.")
    sides = {"error": None, "left": "left", "middle": "middle", "right": "right"}
    truncation = settings.choice("data.truncation", sides, "error")
    images = settings.text("data.image_key")
    columns = _columns(train[0]["path"])
    has_images = settings.is_written("data.image_key") if columns is None else images in columns
    return {
        "train": train,
        "eval": _sources(settings, "data.val_files", "data.val_max_samples") or None,
        "promptField": settings.text("data.prompt_key"),
        "answerField": "reward_model.ground_truth",
        "imagesField": images if has_images else None,
        "maxPromptTokens": prompt_tokens,
        "truncation": None if settings.flag("data.filter_overlong_prompts") else truncation,
        "shuffle": settings.flag("data.shuffle"),
        "keepEvalPrompts": True,
    }


def _sources(settings: Settings, files_key: str, limit_key: str) -> list[Fields]:
    """A source for each file. verl's files are mostly `train.parquet`, so several are named after their folders too."""
    paths = [local_path(str(path)) for path in settings.items(files_key)]
    limit = settings.count(limit_key)
    if limit and (len(paths) > 1 or settings.flag("data.shuffle")):
        settings.note(limit_key, "the limit takes each file's first rows, and not a random sample of all.")
    words = ["-".join(re.findall(r"[A-Za-z0-9_]+", f"{Path(path).parent.name} {Path(path).stem}")) for path in paths]
    names = distinct_names((None, word[-64:].lstrip("-")) for word in words)
    return [
        {"name": name if len(paths) > 1 else None, "path": path, "limit": math.ceil(limit / len(paths)) or None}
        for name, path in zip(names, paths, strict=True)
    ]


def _columns(path: str) -> list[str] | None:
    """Those of a Parquet file, if it is on this machine."""
    if not Path(path).is_file():
        return None
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_schema(path).names
    except (OSError, ValueError):
        return None


def _rollout(settings: Settings, prompt_tokens: int, new_tokens: int) -> Fields:
    if (engine := settings.text(f"{ROLLOUT}.name")) not in ("vllm", "hf", "???"):
        settings.note(f"{ROLLOUT}.name", f"{engine} has no counterpart. The job generates with vLLM.")
    for name in settings.section(f"{ROLLOUT}.engine_kwargs.vllm"):
        settings.note(f"{ROLLOUT}.engine_kwargs.vllm.{name}", "left out. If our vLLM has it, use rollout.engineArgs.")
    truncated = truncated_sampling(settings, f"{ROLLOUT}.")
    if any(truncated.values()):
        settings.note("Truncated sampling", "the trainer normalises over the kept tokens, and verl's over all.")
    longest = prompt_tokens + new_tokens
    return {
        "engine": "transformers" if engine == "hf" else None,
        "samplesPerPrompt": settings.size(f"{ROLLOUT}.n"),
        "maxNewTokens": new_tokens,
        "maxEpisodeTokens": min(longest, settings.count(f"{ROLLOUT}.max_model_len") or longest),
        "temperature": settings.number(f"{ROLLOUT}.temperature"),
        **truncated,
        "replayRouting": settings.choice(f"{ACTOR}.router_replay.mode", {"disabled": None, "R3": True}, "disabled"),
        "maxStaleness": 0,
    }


def _training(settings: Settings) -> Fields:
    prompts = settings.size("data.train_batch_size")
    mini_batch = settings.size(f"{ACTOR}.ppo_mini_batch_size")
    updates = math.ceil(prompts / mini_batch)
    if prompts % mini_batch and updates > 1:
        settings.note(
            f"{ACTOR}.ppo_mini_batch_size", f"it does not divide the batch, so {updates} equal ones are made."
        )
    steps = settings.count("trainer.total_training_steps")
    if steps and settings.is_written("trainer.total_epochs"):
        settings.note("trainer.total_epochs", f"the job takes {steps} steps, even if these epochs end before that.")
    passes = settings.size(f"{ACTOR}.ppo_epochs")
    clip = f"{ACTOR}.grad_clip" if settings.number(f"{ACTOR}.optim.clip_grad") == 1 else f"{ACTOR}.optim.clip_grad"
    is_dynamic = settings.flag(f"{ACTOR}.use_dynamic_bsz")
    recomputes = f"{MODEL}.enable_gradient_checkpointing"
    return {
        "steps": steps or None,
        "epochs": None if steps else settings.size("trainer.total_epochs"),
        "promptsPerStep": prompts,
        "updatesPerStep": updates,
        "passesPerStep": passes if passes > 1 else None,
        "learningRate": settings.number(f"{ACTOR}.optim.lr"),
        "schedule": _schedule(settings),
        "optimizer": {
            "weightDecay": settings.number(f"{ACTOR}.optim.weight_decay"),
            "betas": settings.items(f"{ACTOR}.optim.betas"),
            "maxGradNorm": settings.number(clip),
        },
        "maxTokensPerMicrobatch": settings.size(f"{ACTOR}.ppo_max_token_len_per_gpu") if is_dynamic else None,
        "activationCheckpointing": settings.flag(recomputes) if settings.is_written(recomputes) else None,
        "offload": settings.flag(f"{ACTOR}.fsdp_config.optimizer_offload") or None,
        "seed": settings.count("data.seed") or None,
    }


def _schedule(settings: Settings) -> Fields:
    optim = f"{ACTOR}.optim"
    key = f"{optim}.warmup_style" if settings.is_written(f"{optim}.warmup_style") else f"{optim}.lr_scheduler_type"
    decay = settings.choice(key, {"constant": None, "cosine": "cosine"}, "constant")
    steps = settings.count(f"{optim}.lr_warmup_steps")
    goes_by_ratio = settings.value(f"{optim}.lr_warmup_steps") != 0 and not steps
    return {
        "type": decay,
        "warmupSteps": steps or None,
        "warmupRatio": (goes_by_ratio and settings.number(f"{optim}.lr_warmup_steps_ratio")) or None,
        "minRatio": (decay and settings.number(f"{optim}.min_lr_ratio")) or None,
    }


def _evaluation(settings: Settings) -> Fields:
    temperature = settings.number(f"{ROLLOUT}.val_kwargs.temperature")
    return {
        "everySteps": settings.count("trainer.test_freq") or None,
        "beforeTraining": settings.flag("trainer.val_before_train"),
        "samplesPerPrompt": settings.size(f"{ROLLOUT}.val_kwargs.n"),
        "temperature": temperature,
        **(truncated_sampling(settings, f"{ROLLOUT}.val_kwargs.") if temperature else {}),
        "groupBy": "data_source",
    }


def _checkpoint(settings: Settings) -> Fields:
    """Unless it is told a number, verl keeps every checkpoint. Here the model of each is kept."""
    every = settings.count("trainer.save_freq") or None
    keep = settings.count("trainer.max_actor_ckpt_to_keep") or None
    return {"everySteps": every, "keep": keep, "exportEverySteps": None if keep else every}


def _tracking(settings: Settings) -> Fields:
    """Only loggers that are written: verl's default would have every job need a key."""
    loggers: list[Any] = settings.items("trainer.logger") if settings.is_written("trainer.logger") else []
    for logger in loggers:
        if logger not in ("console", "file", "wandb", "tensorboard"):
            settings.note("trainer.logger", f"{logger} has no counterpart. Every stat is in metrics.jsonl.")
    project = re.sub(r"[/\\#?%:]", "-", settings.text("trainer.project_name"))[:128]
    wandb = {"project": project or "verl", "name": settings.text("trainer.experiment_name")[:128] or None}
    return {"wandb": wandb if "wandb" in loggers else None, "tensorboard": {} if "tensorboard" in loggers else None}


def _roles(settings: Settings) -> Fields:
    """verl's hybrid engine: every accelerator generates and trains in turn."""
    nodes = settings.size("trainer.nnodes")
    gpus = settings.size("trainer.n_gpus_per_node")
    asked = settings.size(f"{ROLLOUT}.tensor_model_parallel_size")
    engine = math.gcd(asked, gpus)
    if engine != asked and settings.is_written(f"{ROLLOUT}.tensor_model_parallel_size"):
        settings.note(f"{ROLLOUT}.tensor_model_parallel_size", f"an engine stays within a node, so it takes {engine}.")
    sequence_keys = (
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "megatron.context_parallel_size",
    )
    split = {
        "tensor": settings.size(f"{ACTOR}.megatron.tensor_model_parallel_size"),
        "pipeline": settings.size(f"{ACTOR}.megatron.pipeline_model_parallel_size"),
        "sequence": max(settings.size(f"{ACTOR}.{key}") for key in sequence_keys),
    }
    shards = settings.count(f"{ACTOR}.fsdp_config.fsdp_size") or nodes * gpus
    split["replicate"] = math.gcd(max(1, nodes * gpus // shards), max(1, nodes * gpus // math.prod(split.values())))
    expert_keys = ("megatron.expert_model_parallel_size", "veomni.expert_parallel_size")
    split["expert"] = max(settings.size(f"{ACTOR}.{key}") for key in expert_keys)
    split["replicate"] = math.gcd(split["replicate"], max(1, nodes * gpus // (split["pipeline"] * split["expert"])))
    return {
        "producers": {
            "colocate": True,
            "offload": settings.flag(f"{ACTOR}.fsdp_config.param_offload") or None,
            "parallelism": {"tensor": engine if engine > 1 else None},
        },
        "consumers": {
            "replicas": nodes,
            "gpus": gpus,
            "parallelism": {axis: size for axis, size in split.items() if size > 1},
        },
    }
