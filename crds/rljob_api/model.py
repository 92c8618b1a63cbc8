"""`spec.model`, whose fields also describe a reference, a critic and a reward model."""

from typing import Any, Literal

from pydantic import Field

from rljob_api.section import Section, is_unset, rule


class Lora(Section):
    """LoRA: trains a low-rank adapter, and leaves the model's own weights frozen."""

    rank: int = Field(16, ge=1, le=1024)
    """The adapter's rank."""
    alpha: float = Field(32, gt=0)
    """LoRA's alpha: the adapter's output is multiplied by this over the rank."""
    target_modules: list[str] | None = Field(None, max_length=64)
    """The linear layers to adapt, such as `q_proj`. All of those in the decoder's layers if left out."""
    target_parameters: list[str] | None = Field(None, min_length=1, max_length=64, exclude_if=is_unset)
    """A mixture's fused tensors of experts to adapt, as in peft: `experts.gate_up_proj` and `experts.down_proj`. Each
    expert gets an adapter of its own. The experts stay frozen if left out."""
    path: str | None = Field(None, min_length=1, max_length=1024)
    """A peft adapter to go on training: a folder or a hub id. Its own rank, alpha and targets apply."""

    @rule(
        "targetModules may be empty only beside targetParameters: leave it out to adapt every linear layer",
        cel="!has(self.targetModules) || size(self.targetModules) > 0 || has(self.targetParameters)",
        broken_by={"targetModules": []},
    )
    def adapts_something(self) -> bool:
        return self.target_modules != [] or self.target_parameters is not None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Model(Section):
    """A model that transformers loads."""

    name: str = Field(min_length=1, max_length=1024)
    """A hub id, or a folder that `from_pretrained` loads."""
    revision: str | None = Field(None, max_length=256)
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute precision of generation and training. `auto` is bfloat16 on a GPU and float32 on a CPU. This is
    mixed precision: master weights are always float32."""
    flash_linear_attention: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether gated delta nets use flash-linear-attention's kernels on a GPU, where they pass the start-up check. On
    if left out. vLLM has kernels of its own."""
    trust_remote_code: bool = False
    """Allows the model's own Python code to run."""
    chat_template: str | None = None
    """A Jinja chat template, in place of the model's own. A reference or a critic reads the policy's tokens, and takes
    no other."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A reference or a critic takes no others."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those in the model's `config.json`. Those for a part, such as `text_config`, are laid over
    the part's own."""
    images: bool = Field(False, exclude_if=is_unset)
    """Shows images to a model that can also train on text alone: Qwen3.5 or Gemma 3. An `imagesField` or a
    `visionEncoder` implies it. Set it if images come only from tools, agents or parts of messages."""
    image_processor_args: dict[str, Any] = Field(default_factory=dict)
    """Values that replace the image processor's own, such as `size`, which decides how many tokens an image takes.
    Only the policy's apply."""
    lora: Lora | None = None
