"""Every built-in stat's key, Prometheus metric and meaning, and how evaluations are read back from those keys."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

_LABEL_PATTERNS = {"k": r"\d+", "column": "[^/=]+"}  # any other label may be any text


@dataclass(frozen=True)
class Stat:
    """A built-in stat. In its key, `{x}` stands for the label x, and a closing `/*` for avg, min and max."""

    key: str
    metric: str  # after `rljob_`; for a key with `/*`, before `_avg`, `_min` and `_max`
    unit: str
    meaning: str

    @property
    def labels(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.key)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        groups = {label: f"(?P<{label}>{_LABEL_PATTERNS.get(label, '.*?')})" for label in self.labels}
        return re.compile(self.key.format_map(groups), re.DOTALL)

    def expanded(self) -> Iterator["Stat"]:
        if not self.key.endswith("/*"):
            yield self
            return
        for end, word in (("avg", "mean"), ("min", "lowest"), ("max", "highest")):
            yield Stat(self.key[:-1] + end, f"{self.metric}_{end}", self.unit, f"{self.meaning} This is the {word}.")


# fmt: off
_EPISODES = [
    Stat("reward/*", "reward", "", "An episode's reward, before filtering."),
    Stat("reward/{part}/*", "reward_part", "", "One named part of an episode's reward, before weighting."),
    Stat("accuracy", "accuracy_ratio", "share", "Episodes that get at least 1 from the reward for correctness."),
    Stat("group_reward_std", "group_reward_std", "", "The standard deviation of rewards within a group."),
    Stat("reward_errors/{part}", "reward_errors", "calls", "Calls of a reward that failed."),
    Stat("reward_cuts/{part}", "reward_cuts", "calls", "Conversations that were cut to fit a reward model."),
    Stat("reward_skips/{part}", "reward_skips", "calls", "Calls of a reward that returned None."),
    Stat("length/*", "length", "tokens", "The response length: an episode's sampled tokens."),
    Stat("prompt_length/*", "prompt_length", "tokens", "The length of a group's prompt."),
    Stat("stop/{reason}", "stop_ratio", "share", "Episodes that ended for this reason."),
    Stat("turns/*", "turns", "turns", "The turns of an agent's episode."),
    Stat("tool_calls/*", "tool_calls", "calls", "The tool calls of an episode."),
    Stat("tool_errors/*", "tool_errors", "calls", "The tool calls of an episode that failed."),
    Stat("episodes", "episodes", "episodes", "Episodes scored, before filtering."),
    Stat("episodes/retried", "episodes_retried", "tries", "Failed tries at an agent's episode, played again alone."),
    Stat("tokens/generated", "tokens_generated", "tokens", "Sampled tokens, before filtering."),
    Stat("cache_hit_rate", "cache_hit_ratio", "share", "The prefix cache's hit rate: requests' tokens not computed."),
    Stat("groups/failed", "groups_failed", "groups", "Prompts given up after three tries."),
    Stat("time/generate", "time_generate_seconds", "s", "How long an episode waits for the engine."),
    Stat("time/container", "time_container_seconds", "s", "How long an episode waits for its container to start."),
    Stat("time/tools", "time_tools_seconds", "s", "How long an episode waits for tools and its environment."),
    Stat("time/score", "time_score_seconds", "s", "How long an episode waits for its rewards."),
    Stat("user/{key}", "user_stat", "", "What your code recorded with rljob.stats."),
]
_GROUPS = [
    Stat("source/{source}/reward/*", "source_reward", "", "An episode's reward in one of several sources."),
    Stat("source/{source}/groups", "source_groups", "groups", "Groups from this source, before filtering."),
    Stat("groups/trained", "groups_trained", "groups", "Groups trained on."),
    Stat("groups/filtered", "groups_filtered", "groups", "Dynamic sampling: groups that algorithm.filter dropped."),
    Stat("groups/stale", "groups_stale", "groups", "With whenStale: mask, groups that came with no token in bound."),
    Stat("groups/displaced", "groups_displaced", "groups", "With it, groups made again as late ones took their place."),
    Stat("tokens/stale", "tokens_stale", "tokens", "With it, sampled tokens that got no loss for their age."),
    Stat("prompts/retired", "prompts_retired", "prompts", "Prompts that algorithm.filter.retireAbove retired."),
    Stat("groups/no_advantage", "groups_no_advantage", "groups", "Trained groups whose advantages are all 0."),
    Stat("staleness/*", "staleness", "versions", "Staleness (off-policy lag) of a group's oldest trained token."),
    Stat("length_penalty/*", "length_penalty", "", "What algorithm.lengthPenalty takes from a reward."),
]
_TRAINING = [
    Stat("loss", "loss", "", "The policy's loss. Near 0 is normal, as advantages sum to 0."),
    Stat("grad_norm", "grad_norm", "", "The norm of the policy's gradient, before clipping."),
    Stat("learning_rate", "learning_rate", "", "The policy's learning rate."),
    Stat("steps/skipped", "steps_skipped", "steps", "1 if an update had non-finite gradients and was not applied."),
    Stat("advantage/*", "advantage", "", "A token's advantage."),
    Stat("entropy/*", "entropy", "nats", "The policy's entropy at a sampled token."),
    Stat("clip_fraction", "clip_fraction", "share", "The clip fraction: tokens at which the loss's clip acted."),
    Stat("masked_fraction", "masked_fraction", "share", "Tokens that the token, sequence or off-policy mask dropped."),
    Stat("logprob_gap/*", "logprob_gap", "nats", "Engine-trainer mismatch in a sampled token's log-probability."),
    Stat("importance_weight/*", "importance_weight", "", "The truncated importance sampling weight of a token."),
    Stat("kl/*", "kl", "nats", "A token's estimate of the KL divergence from the reference."),
    Stat("kl/coefficient", "kl_coefficient", "", "The weight of the KL term."),
    Stat("teacher_kl/*", "teacher_kl", "nats", "A token's k1 estimate of the KL divergence from the teacher."),
    Stat("critic/loss", "critic_loss", "", "The value loss."),
    Stat("critic/grad_norm", "critic_grad_norm", "", "The norm of the critic's gradient, before clipping."),
    Stat("critic/skipped", "critic_skipped", "steps", "1 if an update of the critic had non-finite gradients."),
    Stat("critic/value/*", "critic_value", "", "The critic's value at a token."),
    Stat("router/imbalance", "router_imbalance", "", "The load-balancing loss of a mixture of experts (MoE)."),
    Stat(
        "router/differing",
        "router_differing",
        "",
        "With routing replay, the share of tokens and layers where the trainer's router would choose other experts.",
    ),
]
_MEMORY = Stat("memory/{role}_peak_bytes", "peak_memory_bytes", "bytes",
               "The most memory that one of a role's workers, or the driver, has held: on an accelerator if it has "
               "one, or else in its processes. On the accelerator of a rank, it is this step's.")
_WORK = [
    Stat("tokens/trained", "tokens_trained", "tokens", "Tokens in the loss mask: those sampled, after filtering."),
    Stat("tokens/packed", "tokens_packed", "tokens", "Tokens through the policy, after prefix sharing."),
    Stat("images/encoded", "images_encoded", "images", "Images that the vision encoder took for training."),
    Stat("microbatches", "microbatches", "", "Micro-batches of each data-parallel copy of the model."),
    Stat("memory/retries", "memory_retries", "", "How often passes ran out of memory, and ran again with less."),
    Stat("throughput/generated", "generated_tokens_per_second", "tokens/s", "tokens/generated over time/step."),
    Stat("throughput/packed", "packed_tokens_per_second", "tokens/s", "tokens/packed over time/train."),
    Stat("flops/step", "flops_step", "FLOP", "The consumers' arithmetic, estimated from the model's shape."),
    Stat("flops/peak", "flops_peak", "FLOP/s", "The peak of all the consumers' accelerators, where it is known."),
    Stat("flops/utilization", "flops_utilization_ratio", "share", "MFU: flops/step over flops/peak and time/train."),
    Stat("weights/bytes", "weights_bytes", "bytes", "The size of a version published since the step before."),
    _MEMORY,
    Stat("accelerators/{role}", "accelerators", "", "The accelerators that a role held."),
    Stat("accelerator_seconds/{role}", "step_accelerator_seconds", "s", "A role's accelerators times time/step."),
]
_TIME = [
    Stat("time/step", "time_step_seconds", "s", "The time since the step before."),
    Stat("time/train", "time_train_seconds", "s", "Training, as the driver sees it."),
    Stat("time/encode", "time_encode_seconds", "s", "Of that, encoding the groups' images."),
    Stat("time/inference", "time_inference_seconds", "s", "Of that, a rank's forward passes that need no gradient."),
    Stat("time/backward", "time_backward_seconds", "s", "Of that, a rank's forward and backward passes."),
    Stat("time/optimizer", "time_optimizer_seconds", "s", "Of that, a rank's clipping and optimiser."),
    Stat("time/publish_wait", "time_publish_wait_seconds", "s", "What publishing held the consumers up for."),
    Stat("time/publish", "time_publish_seconds", "s", "Weight sync: publishing, mostly beside the next step."),
    Stat("time/load", "time_load_seconds", "s", "Weight sync: a producer's fetching and applying of a version."),
    Stat("time/checkpoint", "time_checkpoint_seconds", "s", "How long a checkpoint or an export held training up."),
    Stat("time/handover", "time_handover_seconds", "s", "Passing colocated accelerators between the roles."),
    Stat("time/consumer_idle", "time_consumer_idle_seconds", "s", "How long the consumers waited for groups."),
    Stat("time/producer_idle", "time_producer_idle_seconds", "s", "How long a producer had no group to make."),
    Stat("idle/{role}", "idle_ratio", "share", "time/consumer_idle or time/producer_idle over time/step."),
]
_PASS = Stat("pass@{k}", "pass_ratio", "share", "pass@k: the chance that one of k = 1, 2, 4… samples is right.")
_SCORES = [
    Stat("prompts", "prompts", "prompts", "Prompts that were scored."),
    Stat("reward/stderr", "reward_stderr", "", "The standard error of reward/avg, over prompts."),
    Stat("accuracy/stderr", "accuracy_stderr", "", "The standard error of accuracy, over prompts."),
    _PASS,
    Stat("pass@{k}/stderr", "pass_stderr", "", "The standard error of pass@k, over prompts."),
]
# fmt: on


def _evaluated(stat: Stat) -> Stat:
    return replace(stat, key="eval/{set}/" + stat.key, metric=f"eval_{stat.metric}")


def _by_column(stat: Stat) -> Stat:
    return replace(stat, key="eval/{set}/{column}={value}/" + stat.key, metric=f"eval_by_{stat.metric}")


_MEANS = [each for stat in _EPISODES for each in stat.expanded() if each.key in ("reward/avg", "accuracy")]
_FAILED = [stat for stat in _EPISODES if stat.key == "groups/failed"]
SECTIONS = {
    "Episodes": _EPISODES,
    "Groups": _GROUPS,
    "Training": _TRAINING,
    "Work and cost": _WORK,
    "Time": _TIME,
    "Evaluation": [*map(_evaluated, _SCORES), _evaluated(_MEMORY)],
    "Evaluation by a column": [*map(_by_column, [*_MEANS, *_SCORES, *_FAILED])],
}
_LISTED = [*(stat for stats in SECTIONS.values() for stat in stats), *map(_evaluated, _EPISODES)]
STATS = [each for stat in _LISTED for each in stat.expanded()]
"""With `/*` spelt out, and with the stats of episodes again for evaluations."""


@lru_cache(4096)
def look_up(key: str) -> tuple[Stat, dict[str, str]] | None:
    """A key's stat, and its labels."""
    found = [(stat, match) for stat in STATS if (match := stat.pattern.fullmatch(key))]
    # Names may hold slashes, so `eval/a/user/reward/avg` fits twice. A set's name is the shortest that fits.
    stat, match = min(found, key=lambda pair: len(pair[1].groupdict().get("set", "")), default=(None, None))
    return (stat, match.groupdict()) if stat and match else None


def error_key(key: str) -> str:
    """The key of a score's standard error."""
    return f"{key.removesuffix('/avg')}/stderr"


@dataclass(frozen=True)
class SetScore:
    """One evaluation of one set."""

    step: int
    reward: float | None  # None if every prompt failed
    scored: int  # prompts
    failed: int
    stderr: float | None = None  # of the reward; None with one prompt, and in runs of rljob 0.1.0

    def __str__(self) -> str:
        if self.reward is None:
            return f"none (all {self.failed:,} prompts failed)"
        left_out = f" ({self.failed:,} of {self.scored + self.failed:,} prompts failed and are left out)"
        stderr = "" if self.stderr is None else f" ± {self.stderr:.3f}"
        return f"{self.reward:.3f}{stderr}{left_out if self.failed else ''}"


def scored_in(keys: Iterable[str], by_column: bool = False) -> list[str]:
    """The sets that the keys tell of or, `by_column`, their parts as SET/COLUMN=VALUE. Keys have that after `eval/`."""
    prefix = "eval_by" if by_column else "eval"
    name = "{set}/{column}={value}" if by_column else "{set}"
    always_there = (f"{prefix}_reward_avg", f"{prefix}_groups_failed")
    known = filter(None, (look_up(key) for key in keys if key.startswith("eval/")))
    return list(dict.fromkeys(name.format_map(labels) for stat, labels in known if stat.metric in always_there))


def set_scores(
    lines: Iterable[Mapping[str, Any]], samples_per_prompt: int, by_column: bool = False
) -> dict[str, list[SetScore]]:
    """The evaluations of each set, or each part of one, in these lines of `metrics.jsonl`, in their order.

    `samples_per_prompt` is for lines of rljob 0.1.0, which counted episodes and not prompts.
    """
    scores: dict[str, list[SetScore]] = {}
    for line in lines:
        for name in scored_in(line, by_column):
            episodes = line.get(f"eval/{name}/episodes") or 0
            failed = line.get(f"eval/{name}/groups/failed") or 0
            reward = line.get(f"eval/{name}/reward/avg")
            prompts = line.get(f"eval/{name}/prompts") or episodes / samples_per_prompt
            stderr = line.get(f"eval/{name}/reward/stderr")
            score = SetScore(line["step"], reward, round(prompts), round(failed), stderr)
            scores.setdefault(name, []).append(score)
    return scores
