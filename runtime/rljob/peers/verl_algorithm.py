"""verl's advantage, loss, KL, mismatch correction and critic, as `spec.algorithm` and `spec.critic`."""

from rljob.errors import UserError
from rljob.peers.settings import Fields, Settings, local_path
from rljob.peers.verl_settings import ACTOR, CORRECTION, MODEL, OVERLONG, ROLLOUT

_ESTIMATORS = {
    "grpo": ("grpo", {}),
    "grpo_vectorized": ("grpo", {}),
    "rloo": ("rloo", {}),
    "rloo_vectorized": ("rloo", {}),
    "gae": ("ppo", {}),
    "reinforce_plus_plus": ("reinforce++", {}),
    "reinforce_plus_plus_baseline": ("reinforce++", {"type": "drgrpo"}),
}
_AGGREGATIONS = {
    "token-mean": "token",
    "seq-mean-token-mean": "episode",
    "seq-mean-token-sum": "constant",
    "seq-mean-token-sum-norm": "constant",
}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_SEQUENCE_STATISTICS = {"seq_sum_k1": "product", "seq_mean_k1": "geometricMean", "seq_mean_k3": "k3"}
# What the critic has of its own in verl, and shares with the policy here.
_SHARED_WITH_THE_CRITIC = (
    *("grad_clip", "ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode"),
    *("optim.lr_scheduler_type", "optim.warmup_style", "optim.lr_warmup_steps", "optim.lr_warmup_steps_ratio"),
    *("optim.min_lr_ratio", "optim.weight_decay", "optim.betas", "optim.clip_grad"),
)


def algorithm_of(settings: Settings, updates: int, max_new_tokens: int) -> Fields:
    """`updates` counts those of a step, in all its passes."""
    preset, advantage = settings.choice("algorithm.adv_estimator", _ESTIMATORS, "grpo")
    has_group_baseline = preset in ("grpo", "rloo") or bool(advantage)
    if preset == "grpo" and not settings.flag("algorithm.norm_adv_by_std_in_grpo"):
        advantage = {"type": "drgrpo"}
    if has_group_baseline and settings.size(f"{ROLLOUT}.n") == 1:  # verl gives a lone episode no baseline
        advantage = {"type": "reinforce"}
    if not has_group_baseline:
        discount = settings.number("algorithm.gamma")
        advantage = {"discount": None if discount == 1 else discount}
    if preset == "ppo":
        advantage["gaeLambda"] = settings.number("algorithm.lam")
    return {
        "name": preset,
        "advantage": advantage,
        "loss": _loss(settings, updates) | _correction(settings),
        "kl": _kl(settings, has_group_baseline) or (None if preset == "grpo" else {"coefficient": 0}),
        "filter": _filter(settings),
        "lengthPenalty": _length_penalty(settings, max_new_tokens),
    }


def critic_of(settings: Settings, updates: int) -> Fields:
    for name in _SHARED_WITH_THE_CRITIC:
        own = settings.value(f"critic.{name}")
        if own is not None and own != (policys := settings.value(f"{ACTOR}.{name}")):
            settings.note(f"critic.{name}", f"the critic takes the policy's, which is {policys} and not {own}.")
    if settings.count("critic.model.lora_rank") != settings.count(f"{MODEL}.lora_rank"):
        settings.note(
            "critic.model.lora_rank", "the critic has an adapter like the policy's, or none if that has none."
        )
    path = settings.text("critic.model.path")
    if not settings.is_written("critic.model.path"):
        settings.note("critic.model.path", f"the critic starts from the policy, and not from verl's default, {path}.")
        path = settings.text(f"{MODEL}.path")
    overrides = settings.section("critic.model.override_config")
    is_trusted = settings.flag("critic.model.trust_remote_code") or settings.flag(f"{MODEL}.trust_remote_code")
    model = {
        "name": local_path(path, may_be_on_hub=True),
        "trustRemoteCode": is_trusted or None,
        "configOverrides": overrides or None,
    }
    return {
        "model": model if overrides or path != settings.text(f"{MODEL}.path") else None,
        "learningRate": settings.number("critic.optim.lr"),
        "warmupSteps": max(0, settings.count("trainer.critic_warmup") - 1)
        or None,  # verl names the policy's first step
        "valueClip": settings.number("critic.cliprange_value") if updates > 1 else None,
    }


def _loss(settings: Settings, updates: int) -> Fields:
    losses = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
    kind = settings.choice(f"{ACTOR}.policy_loss.loss_mode", losses, "vanilla")
    normalization = settings.choice(f"{ACTOR}.loss_agg_mode", _AGGREGATIONS, "token-mean")
    if kind == "gspo":  # whatever is written
        normalization = "episode"
    if normalization == "constant":
        settings.note(
            f"{ACTOR}.loss_agg_mode",
            "the sum is divided by episodes times maxNewTokens. That is verl's loss but for a constant factor, which "
            "matters only to gradient clipping.",
        )
    loss = {"normalization": normalization, "entropyBonus": settings.number(f"{ACTOR}.entropy_coeff") or None}
    if updates == 1:  # every ratio is 1, so no clip acts, and the three losses have one gradient
        return loss
    low, high = (
        settings.number(f"{ACTOR}.clip_ratio" if settings.value(key) is None else key)
        for key in (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high")
    )
    dual_clip = settings.number(f"{ACTOR}.clip_ratio_c") if kind == "ppo" else None
    return {"type": kind, "clipLow": min(low, 1), "clipHigh": high, "dualClip": dual_clip} | loss


def _correction(settings: Settings) -> Fields:
    """The importance weight and the masks, of which verl has none unless it is asked."""
    levels = {"": "none", "token": "token", "sequence": "sequence"}
    level = settings.choice(f"{CORRECTION}.rollout_is", levels, "token")
    cap = None if level == "none" else settings.number(f"{CORRECTION}.rollout_is_threshold")
    fields: Fields = {"importanceLevel": level, "importanceCap": cap}
    options = [option.strip() for option in settings.text(f"{CORRECTION}.rollout_rs").split(",") if option.strip()]
    thresholds = settings.text(f"{CORRECTION}.rollout_rs_threshold").split(",")
    for index, option in enumerate(options):
        field = "tokenMask" if option == "token_k1" else "sequenceMask"
        if field in fields or option not in ("token_k1", *_SEQUENCE_STATISTICS):
            settings.note(f"{CORRECTION}.rollout_rs", f"{option} has no counterpart here, and masks nothing.")
            continue
        try:
            bounds = [float(each) for each in thresholds[index if len(thresholds) > 1 else 0].split("_")]
            low, high = bounds if len(bounds) > 1 else (1 / bounds[0], bounds[0])
            # verl's k1 is the engine's probability over the trainer's, which is the inverse of the weight.
            band = {"high": high} if option.endswith("k3") else {"low": 1 / high, "high": 1 / low}
        except (ValueError, IndexError, ZeroDivisionError):
            raise UserError(f"{CORRECTION}.rollout_rs_threshold has no bounds for {option}, such as 0.5_2.0.") from None
        fields[field] = {"statistic": _SEQUENCE_STATISTICS.get(option)} | band
    return fields


def _kl(settings: Settings, has_group_baseline: bool) -> Fields | None:
    in_loss = settings.flag(f"{ACTOR}.use_kl_loss") and settings.number(f"{ACTOR}.kl_loss_coef")
    in_reward = settings.flag("algorithm.use_kl_in_reward") and settings.number("algorithm.kl_ctrl.kl_coef")
    if in_loss and in_reward:
        settings.note("algorithm.use_kl_in_reward", "a job has one KL penalty, and this one keeps that in the loss.")
    if in_loss:
        # With a plus, an estimator has k2's gradient. That of k1 is zero on average.
        estimators = {name: kind for name, kind in _KL_ESTIMATORS.items() if kind != "k1"}
        estimators |= {f"{name}+": "k2" for name in _KL_ESTIMATORS}
        estimator = settings.choice(f"{ACTOR}.kl_loss_type", estimators, "low_var_kl")
        return {"coefficient": in_loss, "placement": "loss", "estimator": estimator}
    if not in_reward:
        return None
    if has_group_baseline:
        settings.note(
            "algorithm.use_kl_in_reward",
            "the penalty is taken after the group's baseline and scaling, from each token for itself and later ones. "
            "verl takes the episode's whole penalty before them.",
        )
    is_adaptive = settings.choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True}, "fixed")
    if is_adaptive:
        settings.note("algorithm.kl_ctrl.horizon", "no counterpart. The coefficient moves by up to 2% a step.")
    return {
        "coefficient": in_reward,
        "placement": "reward",
        "estimator": settings.choice("algorithm.kl_penalty", _KL_ESTIMATORS, "kl"),
        "target": settings.number("algorithm.kl_ctrl.target_kl") if is_adaptive else None,
    }


def _filter(settings: Settings) -> Fields | None:
    """DAPO's dynamic sampling."""
    if not settings.flag("algorithm.filter_groups.enable"):
        return None
    metric = settings.text("algorithm.filter_groups.metric")
    if metric.startswith("seq_"):
        settings.note("algorithm.filter_groups.metric", "groups are judged by their rewards before any penalty.")
    return {} if metric in ("", "score") or metric.startswith("seq_") else {"reward": metric}


def _length_penalty(settings: Settings, max_new_tokens: int) -> Fields | None:
    """DAPO's overlong buffer. verl's may end at another length than the limit, so ours has its start and its slope."""
    if not settings.flag(f"{OVERLONG}.enable"):
        return None
    if settings.text("reward_model.reward_manager") != "dapo":
        settings.note(f"{OVERLONG}.enable", "left out, since verl heeds it only with the reward manager dapo.")
        return None
    length = settings.size(f"{OVERLONG}.len")
    end = settings.count("reward_model.reward_kwargs.max_resp_len") or max_new_tokens
    buffer = max_new_tokens - (end - length)
    factor = settings.number(f"{OVERLONG}.penalty_factor") * buffer / length
    return {"bufferTokens": buffer, "factor": factor} if buffer > 0 else None
