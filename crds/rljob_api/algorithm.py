"""`spec.algorithm` and the models beside the policy. What an algorithm's part leaves out, the preset decides."""

from typing import Literal

from pydantic import Field

from rljob_api.model import Model
from rljob_api.roles import Consumers, Role
from rljob_api.section import Section, is_unset, rule

Preset = Literal["grpo", "dapo", "drgrpo", "gspo", "cispo", "rloo", "reinforce++", "ppo", "distill", "sft"]
AdvantageType = Literal["grpo", "drgrpo", "rloo", "reinforce", "gae"]
LossType = Literal["ppo", "gspo", "cispo"]
Normalization = Literal["token", "episode", "group", "constant"]
ImportanceLevel = Literal["token", "sequence", "none"]
KLPlacement = Literal["loss", "reward"]
KLEstimator = Literal["k1", "k2", "k3"]


class Advantage(Section):
    """The advantage estimator: how much better than expected each sampled token turned out."""

    type: AdvantageType | None = None
    """`grpo`: the reward less the group's mean, over its standard deviation. `drgrpo`: undivided. `rloo`: with a
    leave-one-out baseline. `reinforce`: the reward. `gae`: generalised advantage estimation (GAE), with a critic."""
    function: str | None = Field(None, max_length=256)
    """`module:function`, in place of `type`. It takes a group's rewards and lengths and returns their advantages."""
    whiten: bool | None = None
    """Advantage whitening: scales the advantages of a step's tokens to mean 0 and variance 1."""
    discount: float | None = Field(None, gt=0, le=1)
    """The discount factor, gamma: it multiplies a reward once for each sampled token further back. 1 if left out."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """GAE's lambda: 0 gives one-step TD errors, which trust the critic, and 1 Monte Carlo returns. 0.95 if left out."""


class TokenMask(Section):
    """A token mask, as in IcePop: no policy loss where the importance weight, before its cap, leaves a band."""

    low: float = Field(0.5, ge=0, lt=1)
    """The least weight that is kept."""
    high: float = Field(5.0, gt=1)
    """The greatest weight that is kept."""


class SequenceMask(Section):
    """A sequence mask, or rejection sampling: no policy loss for an episode that the engine sampled too differently."""

    statistic: Literal["geometricMean", "product", "k3"] = "geometricMean"
    """What is made of its tokens' importance weights w. `k3` is the mean of w - 1 - log w."""
    low: float = Field(0.0, ge=0, lt=1)
    """The least value that is kept."""
    high: float = Field(gt=0)
    """The greatest value that is kept, such as 1.001 for the geometric mean, or 0.01 for `k3`."""

    @rule(
        "this would mask episodes with no mismatch: high must be over 1, or for k3, low must be 0",
        cel="self.statistic == 'k3' ? self.low == 0.0 : self.high > 1.0",
        broken_by={"high": 0.5},
    )
    def keeps_a_match(self) -> bool:
        return self.low == 0 if self.statistic == "k3" else self.high > 1


class Loss(Section):
    """The policy loss, which is decoupled PPO. The clip, and so its fields, need several updates in a step."""

    type: LossType | None = None
    """The surrogate. `ppo` clips each token's ratio and `gspo` each episode's. `cispo` keeps clipped gradients."""
    function: str | None = Field(None, max_length=256)
    """`module:function`, in place of `type`. It takes a micro-batch's sampled tokens and returns a loss for each."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """PPO's lower clip range, epsilon: the probability ratio is clipped below at 1 minus this."""
    clip_high: float | None = Field(None, ge=0)
    """PPO's upper clip range, DAPO's clip-higher: the probability ratio is clipped above at 1 plus this."""
    dual_clip: float | None = Field(None, gt=1)
    """Dual-clip PPO: where the advantage is negative, a ratio above this gives no gradient."""
    normalization: Normalization | None = None
    """Loss aggregation, or what counts equally: each `token`, each `episode` or each `group`. `constant` divides the
    sum over tokens by the number of episodes times `rollout.maxNewTokens`."""
    importance_cap: float | None = Field(None, ge=1)
    """Truncated importance sampling (TIS): the cap on the weight that corrects an off-policy token. If left out
    it is 2, or `tokenMask.high`."""
    importance_level: ImportanceLevel | None = Field(None, exclude_if=is_unset)
    """Whether the importance weight is each `token`'s own, which is the default, their product over the `sequence`, or
    `none`. The masks apply in any case."""
    token_mask: TokenMask | None = Field(None, exclude_if=is_unset)
    sequence_mask: SequenceMask | None = Field(None, exclude_if=is_unset)
    off_policy_mask: float | None = Field(None, gt=0, exclude_if=is_unset)
    """Off-policy sequence masking: no policy loss at a negative advantage, in an episode whose tokens the policy now
    finds less likely than the engine did, by more than this many nats on average."""
    mask_cut_off: bool | None = Field(None, exclude_if=is_unset)
    """Overlong filtering: leaves episodes that were cut off out of the loss, but not out of the baseline."""
    entropy_bonus: float | None = Field(None, ge=0)
    """The entropy coefficient: this multiple of the policy's entropy is subtracted from the loss."""


class KL(Section):
    """The KL penalty: a cost for moving away from the reference model."""

    coefficient: float | None = Field(None, ge=0)
    """The KL coefficient, beta: the penalty's weight. With 0, no reference model is loaded."""
    placement: KLPlacement | None = None
    """Whether the penalty is added to the `loss` or taken from each token's `reward`."""
    estimator: KLEstimator | None = None
    """The KL estimator, which needs only the sampled tokens. `k3` in the loss and `k1` in the reward if left out."""
    target: float | None = Field(None, gt=0)
    """Adaptive KL control: moves the coefficient after each step, to hold the mean divergence per token near this."""


class Filter(Section):
    """Dynamic sampling: replaces groups that teach nothing. `{}` drops those whose rewards are all equal."""

    reward: str | None = None
    """The reward part to judge by. The whole reward if left out."""
    above: float | None = None
    """Keeps instead the groups whose mean reward is above this."""
    below: float | None = None
    """Keeps instead the groups whose mean reward is below this. With `above`, both must hold."""
    retire_above: float | None = Field(None, gt=0, le=1, exclude_if=is_unset)
    """Retires a prompt whose group reaches this accuracy: it is not handed out in later epochs. By itself it drops no
    group."""

    @rule(
        "above must be less than below, or no group could pass",
        cel="!has(self.above) || !has(self.below) || self.above < self.below",
        broken_by={"above": 0.5, "below": 0.5},
    )
    def has_room(self) -> bool:
        return self.above is None or self.below is None or self.above < self.below


class LengthPenalty(Section):
    """Overlong reward shaping: lowers the reward of an episode whose longest turn nears `rollout.maxNewTokens`."""

    buffer_tokens: int | None = Field(None, ge=1)
    """The overlong buffer: the penalty grows linearly over this many last tokens. A fifth of the limit if left out."""
    factor: float | None = Field(None, ge=0)
    """The penalty at the limit. If left out it is 1, or under `dapo` half of the range of the step's rewards."""


class Algorithm(Section):
    """The RL algorithm: how rewards become gradients."""

    name: Preset = "grpo"
    """A preset. The other fields override its parts. `sft` is supervised fine-tuning, on the data's own replies."""
    advantage: Advantage | None = None
    loss: Loss | None = None
    kl: KL | None = None
    filter: Filter | None = None
    length_penalty: LengthPenalty | None = None


class Reference(Section):
    """The reference model: the frozen model that `algorithm.kl` compares the policy with."""

    model: Model | None = None
    """A model with the policy's vocabulary. `spec.model`, as it was before training, if left out."""
    role: Consumers | None = None
    """Pods of its own. It lives in the consumers' processes if left out."""


class Critic(Section):
    """The critic, or value model, which predicts returns for the `gae` advantage, as in `ppo`."""

    model: Model | None = None
    """A model with the policy's vocabulary, which gets a new value head. `spec.model` if left out."""
    learning_rate: float = Field(1e-5, ge=0)
    """The peak learning rate. It follows `training.schedule`."""
    warmup_steps: int = Field(0, ge=0)
    """Critic warm-up: steps at the start in which only the critic learns."""
    value_clip: float = Field(0.2, gt=0)
    """Value clipping: how far a value is pushed in one step. It acts only with several updates in a step."""
    role: Consumers | None = None
    """Pods of its own. It lives in the consumers' processes if left out."""


class Teacher(Section):
    """On-policy distillation: a frozen model that judges each sampled token. It adds to any algorithm's advantages."""

    model: Model
    """A model with the policy's tokenizer."""
    weight: float = Field(1.0, gt=0)
    """A token's advantage gains this times the teacher's log-probability less the policy's."""
    role: Consumers | None = None
    """Pods of its own. It lives in the consumers' processes if left out."""


class VisionEncoder(Section):
    """The vision tower: the part of a vision-language model that turns images into embeddings."""

    train: bool = Field(False, exclude_if=is_unset)
    """Trains the tower and its connector with the policy, at the same learning rate. They are frozen if left out."""
    role: Role | None = None
    """Pods of its own for a frozen tower, with one copy on each accelerator. It lives in the consumers' processes if
    left out."""
