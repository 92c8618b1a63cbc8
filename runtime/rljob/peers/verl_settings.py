"""verl's settings, as of its version 0.8: their defaults, those with no counterpart, and those of its machinery."""

import re
from typing import Any

from rljob.peers.settings import Peer, flattened

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
CORRECTION = "algorithm.rollout_correction"
OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"

CONFIG_NAMES = ("ppo_trainer", "ppo_megatron_trainer")
# Other versions' names, by how they begin.
SYNONYMS = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward_manager.name": "reward_model.reward_manager",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
    "reward.reward_kwargs.": "reward_model.reward_kwargs.",
    "reward.sandbox_fusion.": "reward_model.sandbox_fusion.",
    "reward.num_workers": "reward_model.num_workers",
    "reward_model.overlong_buffer.": f"{OVERLONG}.",
}

_EXAMPLE_MODEL = "~/models/deepseek-llm-7b-chat"
_OPTIMIZER = {
    "lr_scheduler_type": "constant",
    "warmup_style": None,
    "lr_warmup_steps": -1,
    "lr_warmup_steps_ratio": 0.0,
    "min_lr_ratio": 0.0,
    "weight_decay": 0.01,
    "betas": [0.9, 0.999],
    "clip_grad": 1.0,
}
_DEFAULTS: dict[str, Any] = {
    f"{ACTOR}.router_replay.mode": "disabled",
    "data": {
        "train_files": "~/data/rlhf/gsm8k/train.parquet",
        "val_files": "~/data/rlhf/gsm8k/test.parquet",
        "train_max_samples": -1,
        "val_max_samples": -1,
        "prompt_key": "prompt",
        "image_key": "images",
        "max_prompt_length": 512,
        "max_response_length": 512,
        "filter_overlong_prompts": False,
        "truncation": "error",
        "train_batch_size": 1024,
        "shuffle": True,
        "seed": None,
        "trust_remote_code": False,
    },
    MODEL: {
        "path": _EXAMPLE_MODEL,
        "trust_remote_code": False,
        "custom_chat_template": None,
        "enable_gradient_checkpointing": True,
        "lora_rank": 0,
        "lora_alpha": 16,
        "target_modules": "all-linear",
        "target_parameters": None,
        "lora_adapter_path": None,
    },
    ACTOR: {
        "optim": _OPTIMIZER | {"lr": 1e-6},
        "grad_clip": 1.0,
        "ppo_mini_batch_size": 256,
        "ppo_epochs": 1,
        "use_dynamic_bsz": False,
        "ppo_max_token_len_per_gpu": 16384,
        "policy_loss.loss_mode": "vanilla",
        "clip_ratio": 0.2,
        "clip_ratio_low": 0.2,
        "clip_ratio_high": 0.2,
        "clip_ratio_c": 3.0,
        "loss_agg_mode": "token-mean",
        "entropy_coeff": 0,
        "use_kl_loss": False,
        "kl_loss_coef": 0.001,
        "kl_loss_type": "low_var_kl",
        "freeze_vision_tower": False,
        "ulysses_sequence_parallel_size": 1,
        "fsdp_config": {
            "fsdp_size": -1,
            "param_offload": False,
            "optimizer_offload": False,
            "ulysses_sequence_parallel_size": 1,
        },
        "megatron": {
            "tensor_model_parallel_size": 1,
            "pipeline_model_parallel_size": 1,
            "context_parallel_size": 1,
            "expert_model_parallel_size": 1,
        },
        "veomni": {"expert_parallel_size": 1},
    },
    ROLLOUT: {
        "name": "vllm",
        "dtype": "bfloat16",
        "n": 1,
        "temperature": 1.0,
        "top_p": 1,
        "top_k": -1,
        "prompt_length": None,
        "response_length": None,
        "max_model_len": None,
        "tensor_model_parallel_size": 2,
        "val_kwargs": {"n": 1, "temperature": 0, "top_p": 1.0, "top_k": -1},
        "agent.default_agent_loop": "single_turn_agent",
        "multi_turn": {
            "enable": False,
            "tool_config_path": None,
            "max_assistant_turns": None,
            "max_user_turns": None,
            "max_parallel_calls": 1,
            "max_tool_response_length": 256,
            "tool_response_truncate_side": "middle",
        },
    },
    "critic": {
        "model": {"path": _EXAMPLE_MODEL, "trust_remote_code": False, "lora_rank": 0},
        "optim": _OPTIMIZER | {"lr": 1e-5},
        "grad_clip": 1.0,
        "cliprange_value": 0.5,
        "ppo_mini_batch_size": None,
        "ppo_epochs": None,
        "loss_agg_mode": None,
    },
    "reward_model": {
        "enable": False,
        "model": {"path": "~/models/FsfairX-LLaMA3-RM-v0.1", "trust_remote_code": False},
        "max_length": None,
        "enable_resource_pool": False,
        "nnodes": 0,
        "n_gpus_per_node": 8,
        "reward_manager": "naive",
        "reward_kwargs.max_resp_len": None,
    },
    OVERLONG: {"enable": False, "len": 0, "penalty_factor": 0.0},
    "custom_reward_function": {"path": None, "name": "compute_score"},
    "algorithm": {
        "adv_estimator": "gae",
        "gamma": 1.0,
        "lam": 1.0,
        "norm_adv_by_std_in_grpo": True,
        "use_kl_in_reward": False,
        "kl_penalty": "kl",
        "kl_ctrl": {"type": "fixed", "kl_coef": 0.001, "target_kl": 0.1},
        "filter_groups": {"enable": False, "metric": None},
    },
    CORRECTION: {"rollout_is": None, "rollout_is_threshold": 2.0, "rollout_rs": None, "rollout_rs_threshold": None},
    "trainer": {
        "total_epochs": 30,
        "total_training_steps": None,
        "critic_warmup": 0,
        "project_name": "verl_examples",
        "experiment_name": "gsm8k",
        "logger": ["console", "wandb"],
        "nnodes": 1,
        "n_gpus_per_node": 8,
        "save_freq": -1,
        "max_actor_ckpt_to_keep": None,
        "test_freq": -1,
        "val_before_train": True,
    },
}

_ADAMW = "The optimiser is AdamW."
_TRANSFORM = "Shape the rows with data.transform."
_OWN_FILES = "A model's config and tokenizer come from its own folder."
_PRECISION = "Master weights are float32, and model.dtype is the compute precision."
_OWN_LOOP = "Write it as an agent.environment."
_OWN_REWARD = "Name the reward's function in rewards."
_LACKING: dict[str, tuple[Any, str]] = {
    "data.custom_cls.path": (None, _TRANSFORM),
    "data.datagen.path": (None, _TRANSFORM),
    "data.sampler.class_path": (None, "Rows come shuffled, or in order."),
    "data.tokenizer": (None, _OWN_FILES),
    "data.video_key": ("videos", "The model is shown no video."),
    "data.reward_fn_key": ("data_source", "Rewards read the column data_source. Copy yours there, in data.transform."),
    f"{MODEL}.hf_config_path": (None, _OWN_FILES),
    f"{MODEL}.tokenizer_path": (None, _OWN_FILES),
    f"{MODEL}.external_lib": (None, "The model must be one that transformers loads."),
    f"{MODEL}.exclude_modules": (None, "Only the decoder's layers get adapters. Name some in lora.targetModules."),
    f"{MODEL}.mtp.enable": (False, "Multi-token prediction is neither trained nor used."),
    f"{ACTOR}.shuffle": (False, "Each pass takes the mini-batches in the same order."),
    f"{ACTOR}.loss_scale_factor": (None, "The constant normalisation divides by episodes times maxNewTokens."),
    f"{ACTOR}.fsdp_config.model_dtype": ("fp32", _PRECISION),
    f"{ACTOR}.fsdp_config.dtype": ("bfloat16", _PRECISION),
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": ("bf16", _PRECISION),
    f"{ROLLOUT}.do_sample": (True, "Training always samples."),
    f"{ROLLOUT}.ignore_eos": (False, "A turn ends at the end-of-sequence token."),
    f"{ROLLOUT}.over_sample_rate": (0, "A step waits for all its groups, unless rollout.maxStaleness is above 0."),
    f"{ROLLOUT}.quantization": (None, "The engine generates in the compute precision."),
    f"{ROLLOUT}.skip_rollout": (False, "Every step generates."),
    f"{ROLLOUT}.agent.agent_loop_config_path": (None, _OWN_LOOP),
    f"{ROLLOUT}.agent.custom_async_server.path": (None, "The engine is vLLM or transformers."),
    f"{ROLLOUT}.multi_turn.interaction_config_path": (None, _OWN_LOOP),
    "critic.shuffle": (False, "Each pass takes the mini-batches in the same order."),
    "critic.model.fsdp_config.model_dtype": ("fp32", _PRECISION),
    "reward_model.sandbox_fusion.url": (None, "Score programs with the code reward, which has a sandbox of its own."),
    "reward_model.reward_loop_module_path": (None, _OWN_REWARD),
    "reward_manager.module.path": (None, _OWN_REWARD),
    "algorithm.use_pf_ppo": (False, "Episodes are not resampled by their rewards."),
    f"{CORRECTION}.bypass_mode": (False, "The clip is around the trainer's probabilities, and not the engine's."),
    f"{CORRECTION}.rollout_is_batch_normalize": (False, "Importance weights are not divided by their mean."),
    "trainer.val_only": (False, "To evaluate only, give the job to `rljob eval`."),
    "trainer.resume_mode": ("auto", "A run resumes from its folder. To start afresh, give it another with --output."),
    "trainer.resume_from_path": (None, "verl's checkpoints do not load. Merge one, and name it in model.name."),
    "trainer.default_hdfs_dir": (None, "Give the run folder's URL with --output."),
}
for _owner in (ACTOR, "critic"):
    _LACKING[f"{_owner}.optim.optimizer"] = ("AdamW", _ADAMW)
    _LACKING[f"{_owner}.optim.optimizer_impl"] = ("torch.optim", _ADAMW)
    _LACKING[f"{_owner}.optim.override_optimizer_config"] = (None, _ADAMW)
    _LACKING[f"{_owner}.optim.num_cycles"] = (0.5, "The cosine falls once.")

_WORKER = r"(actor_rollout_ref\.(actor|ref|rollout|model)|critic(\.model)?|reward_model(\.model|\.rollout)?)"
_MACHINERY = (
    r"(.*\.)?_target_|(hydra|ray_kwargs|ray_init|global_profiler|transfer_queue)\..*",
    r"actor_rollout_ref\.(hybrid_engine|nccl_timeout)",
    # How any worker lays out, batches, fuses and profiles its computation.
    rf"{_WORKER}\.(profiler|checkpoint|fused_kernel_options|tiled_mlp)\..*",
    rf"{_WORKER}\.(strategy|rollout_n|data_loader_seed|ulysses_sequence_parallel_size|optim\.total_training_steps)",
    rf"{_WORKER}\.(ppo_|log_prob_|forward_)?(micro_batch_size(_per_gpu)?|max_token_len_per_gpu|use_dynamic_bsz)",
    rf"{_WORKER}\.use_(remove_padding|fused_kernels|liger|shm|torch_compile|prefix_grouper)",
    rf"{_WORKER}\.enable_(gradient_checkpointing|activation_offload)",
    rf"{_WORKER}(\.fsdp_config)?\.(entropy_checkpointing|entropy_from_logits_with_chunking)",
    rf"{_WORKER}\.fsdp_config\.(wrap_policy\..*|(param|optimizer)_offload|offload_policy|reshard_after_forward|seed)",
    rf"{_WORKER}\.fsdp_config\.(fsdp_size|forward_prefetch|forward_only|use_orig_params|use_torch_compile|strategy)",
    rf"{_WORKER}\.fsdp_config\.(full_determinism|ulysses_sequence_parallel_size|(model_)?dtype|mixed_precision\..*)",
    rf"{_WORKER}\.megatron\.(\w+_parallel(_size)?|\w+_offload|(use|vanilla)_mbridge|(use_)?dist_checkpointing\w*|seed)",
    rf"{ACTOR}\.(calculate_entropy|calculate_sum_pi_squared|sum_pi_squared_checkpointing)",
    # The engines.
    rf"{_WORKER}\.(gpu_memory_utilization|enforce_eager|cudagraph_capture_sizes|free_cache_engine|load_format)",
    rf"{_WORKER}\.(max_num_(seqs|batched_tokens)|enable_(chunked_prefill|prefix_caching)|disable_log_stats)",
    rf"{_WORKER}\.((data|expert|tensor_model|pipeline_model)_parallel_size|skip_tokenizer_init|layered_summon)",
    rf"{ROLLOUT}\.(mode|logprobs_mode|scheduling_policy|multi_stage_wake_up|calculate_log_probs|agent\.num_workers)",
    rf"{ROLLOUT}\.((checkpoint_engine|trace|prometheus|engine_kwargs\.(sglang|trtllm))\..*|update_weights_bucket_\w+)",
    rf"{ROLLOUT}\.multi_turn\.(format|use_inference_chat_template|tokenization_sanity_check_mode)",
    r"reward_model\.(rollout\..*|num_workers|use_reward_loop|launch_reward_fn_async)",
    # Loading data, logging and keeping files.
    r"data\.(use_shm|val_batch_size|gen_batch_size|return_\w+|dataloader_num_workers|validation_shuffle)",
    r"data\.(filter_overlong_prompts_workers|image_patch_size|tool_config_path)",
    r"trainer\.(balance_batch|log_val_generations|(rollout|validation)_data_dir|esi_redundant_time|device)",
    r"trainer\.(default_local_dir|del_local_ckpt_after_load|max_critic_ckpt_to_keep|use_legacy_worker_impl)",
    rf"trainer\.ray_wait_register_center_timeout|{OVERLONG}\.log|algorithm\.filter_groups\.max_num_gen_batches",
    # The details of features that are named themselves, where they are on.
    r"data\.(custom_cls\.name|datagen\.name|sampler\.class_name)|algorithm\.pf_ppo\.(reweight_method|weight_pow)",
    rf"{ACTOR}\.(tau_(pos|neg)|policy_loss\.(clip_cov_(ratio|lb|ub)|kl_cov_ratio|ppo_kl_coef))|{CORRECTION}\.loss_type",
    rf"{_WORKER}\.(router_replay\.\w+|mtp(\.\w+)?|external_lib|enable_rollout_routing_replay)",
    rf"{ROLLOUT}\.(quantization_config_file|skip_dump_dir|agent\.custom_async_server\.name)",
    rf"{ROLLOUT}\.(val_kwargs\.do_sample|multi_turn\.num_repeat_rollouts)",  # verl itself no longer reads these
    r"algorithm\.kl_ctrl\.horizon",
    r"critic\.(enable|model\.(tokenizer_path|lora_alpha|target_modules))|reward_manager\.(source|module\.name)",
    r"reward_model\.(model\.input_tokenizer|reward_loop_(source|class_name)|sandbox_fusion\.\w+)",
)

VERL = Peer("verl", flattened(_DEFAULTS), _LACKING, re.compile("|".join(_MACHINERY)))
