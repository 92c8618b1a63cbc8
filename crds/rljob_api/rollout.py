"""`spec.rollout` and `spec.evaluation`."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.section import Section


class Rollout(Section):
    """The rollouts: how training episodes are generated."""

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The inference engine. `auto` is vLLM where it is installed and the producers have GPUs, or else transformers."""
    samples_per_prompt: int = Field(8, ge=2, le=4096)
    """The group size: how many episodes are sampled for each prompt. Advantages compare them with each other."""
    max_new_tokens: int = Field(512, ge=1)
    """The maximum response length: the most tokens that the model may generate in one turn."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """The most tokens of an episode, with its prompt and observations. The model's context if left out."""
    temperature: float = Field(1.0, gt=0)
    """The sampling temperature, which the trainer applies too."""
    stop: list[str] = Field(default_factory=list, max_length=16)
    """Stop sequences: texts that end a turn, besides the model's end-of-sequence tokens."""
    max_staleness: int | None = Field(None, ge=0, le=64)
    """The staleness (off-policy) bound: how many policy versions old a token may be when it is trained on. 0 is
    synchronous and on-policy. If left out it is 1, or 0 with `producers.colocate`."""
    timeout_seconds: float = Field(3600, gt=0)
    """A group's deadline, for generation and scoring together. A prompt that misses it three times is given up."""
    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the engine, such as vLLM's `gpu_memory_utilization`."""


class Evaluation(Section):
    """When and how `data.eval` is scored. It always runs before the first step and after the last."""

    every_steps: int | None = Field(None, ge=1)
    """Also evaluates after every this many steps."""
    samples_per_prompt: int = Field(1, ge=1, le=4096)
    """Episodes for each evaluation prompt. With several, pass@k is reported too."""
    temperature: float = Field(0.0, ge=0)
    """The sampling temperature. 0 is greedy."""
