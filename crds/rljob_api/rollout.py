"""`spec.rollout` and `spec.evaluation`."""

from typing import Any, Literal, Self

from pydantic import Field

from rljob_api.section import Section, is_unset

_COLUMN_PATTERN = r"^[^/=\x00-\x1f]*$"  # it stands in stats' keys, between a slash and an equals sign


class Rollout(Section):
    """The rollouts: how training episodes are generated."""

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The inference engine. `auto` is vLLM where it is installed and the producers have GPUs, or else transformers."""
    samples_per_prompt: int = Field(8, ge=1, le=4096)
    """The group size: how many episodes are sampled for each prompt. The `grpo`, `drgrpo` and `rloo` advantages
    compare them with each other, and need at least 2."""
    max_new_tokens: int = Field(512, ge=1)
    """The maximum response length: the most tokens that the model may generate in one turn."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """The most tokens of an episode, with its prompt and observations. The model's context if left out."""
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature, which the trainer applies too."""
    top_p: float | None = Field(None, gt=0, le=1, exclude_if=is_unset)
    """Top-p (nucleus) sampling. The trainer normalises over the very tokens that the engine kept."""
    top_k: int | None = Field(None, ge=2, exclude_if=is_unset)
    """Top-k sampling, likewise. It acts before `topP`."""
    stop: list[str] = Field(default_factory=list, max_length=16)
    """Stop sequences: texts that end a turn, besides the model's end-of-sequence tokens."""
    max_staleness: int | None = Field(None, ge=0, le=64)
    """The staleness (off-policy) bound: how many policy versions old a token may be when it is trained on. 0 is
    synchronous and on-policy. If left out it is 1, or 0 with `producers.colocate`."""
    when_stale: Literal["wait", "mask"] = Field("wait", exclude_if=lambda value: value == "wait")
    """What keeps that bound for a slow group. With `wait`, the last step that may train on it waits for it. With
    `mask`, steps go on without it, and its tokens that are past the bound when it is trained on get no loss."""
    timeout_seconds: float = Field(3600, gt=0)
    """A group's deadline, for generation and scoring together. A prompt that misses it three times is given up."""
    replay_routing: bool = Field(False, exclude_if=is_unset)
    """Routing replay (R3), for a mixture of experts: the trainer gives each token the experts that the engine did."""
    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the engine, such as vLLM's `gpu_memory_utilization`."""
    patch_weights: bool = Field(True, exclude_if=bool)
    """Sparse weight updates: the engine writes only the elements that changed, wherever its layout allows. If false,
    it reloads the whole model at each update."""
    merge_lora: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether the engine merges `model.lora` into its weights at each update, instead of serving it as an adapter. If
    left out, vLLM serves it on accelerators, and it is merged elsewhere."""
    discard_weights: bool = Field(True, exclude_if=bool)
    """Whether a colocated engine that must free its weights discards them, and loads the next version as it wakes. If
    false, it copies them to the host and back."""

    @property
    def is_truncated(self) -> bool:
        return (self.top_p or 1) < 1 or self.top_k is not None


class SetEvaluation(Section):
    """One set's own settings. Each replaces that of `spec.evaluation`."""

    samples_per_prompt: int | None = Field(None, ge=1, le=4096)
    """Replaces `evaluation.samplesPerPrompt` for this set."""
    temperature: float | None = Field(None, ge=0)
    """Replaces `evaluation.temperature` for this set."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Replaces `evaluation.topP` for this set. 1 turns it off."""
    top_k: int | None = Field(None, ge=0)
    """Replaces `evaluation.topK` for this set. 0 turns it off."""
    max_new_tokens: int | None = Field(None, ge=1)
    """Replaces `evaluation.maxNewTokens` for this set."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """Replaces `evaluation.maxEpisodeTokens` for this set."""
    group_by: str | None = Field(None, max_length=128, pattern=_COLUMN_PATTERN)
    """Replaces `evaluation.groupBy` for this set. An empty text turns it off."""


class Evaluation(Section):
    """When and how `data.eval` is scored. It always runs after the last step."""

    every_steps: int | None = Field(None, ge=1)
    """Also evaluates after every this many steps."""
    before_training: bool = Field(True, exclude_if=bool)
    """Also evaluates before the first step, which is the baseline that later results are compared with."""
    samples_per_prompt: int = Field(1, ge=1, le=4096)
    """Episodes for each evaluation prompt. With several, pass@k is reported too."""
    temperature: float = Field(0.0, ge=0)
    """The sampling temperature. 0 is greedy."""
    top_p: float | None = Field(None, gt=0, le=1, exclude_if=is_unset)
    """Top-p (nucleus) sampling: samples from the likeliest tokens that together have this probability."""
    top_k: int | None = Field(None, ge=0, exclude_if=is_unset)
    """Top-k sampling: samples from this many of the likeliest tokens. It acts before `topP`, and 0 turns it off."""
    max_new_tokens: int | None = Field(None, ge=1, exclude_if=is_unset)
    """The maximum response length: the most tokens of one turn. `rollout.maxNewTokens` if left out."""
    max_episode_tokens: int | None = Field(None, ge=2, exclude_if=is_unset)
    """The most tokens of an episode, with its prompt and observations. If left out it is `rollout.maxEpisodeTokens`,
    plus what `maxNewTokens` has over the rollouts'."""
    group_by: str | None = Field(None, max_length=128, pattern=_COLUMN_PATTERN, exclude_if=is_unset)
    """A column, such as `data_source`, for each of whose values the scores are also reported. It may have 64 values
    in a set. A dotted path reaches into nested columns."""

    def for_set(self, own: SetEvaluation | None, rollout: Rollout) -> Self:
        """The settings of one set, with the lengths that it takes from the rollouts filled in."""
        given = {name: value for name, value in own or () if value is not None}
        settings = self.model_copy(update=given)
        turn = settings.max_new_tokens or rollout.max_new_tokens
        episode = settings.max_episode_tokens
        if not episode and rollout.max_episode_tokens:
            episode = rollout.max_episode_tokens + max(0, turn - rollout.max_new_tokens)
        return settings.model_copy(update={"max_new_tokens": turn, "max_episode_tokens": episode})
