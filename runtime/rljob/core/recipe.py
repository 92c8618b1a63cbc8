"""An algorithm with every part decided: a preset, with the manifest's overrides laid over it."""

from dataclasses import dataclass, replace
from typing import Any

from rljob.errors import UserError
from rljob_api import algorithm as api
from rljob_api.job import Spec
from rljob_api.section import Section

# A ratio is 1 in a step's first update, so an algorithm that is defined by its clip needs more. GSPO's paper has four.
_UPDATES_FOR_A_CLIP = 4


@dataclass(frozen=True)
class AdvantageRecipe:
    """`algorithm.advantage`, with every default filled in."""

    type: api.AdvantageType = "grpo"
    function: str | None = None
    whiten: bool = False
    discount: float = 1.0
    gae_lambda: float = 0.95


@dataclass(frozen=True)
class LossRecipe:
    """`algorithm.loss`, with every default filled in."""

    type: api.LossType = "ppo"
    function: str | None = None
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    normalization: api.Normalization = "episode"
    importance_cap: float = 2.0
    importance_level: api.ImportanceLevel = "token"
    token_mask: api.TokenMask | None = None
    sequence_mask: api.SequenceMask | None = None
    off_policy_mask: float | None = None
    mask_cut_off: bool = False
    entropy_bonus: float = 0.0

    @property
    def masks_mismatch(self) -> bool:
        return bool(self.token_mask or self.sequence_mask or self.off_policy_mask)


@dataclass(frozen=True)
class KLRecipe:
    """`algorithm.kl`, with every default filled in."""

    coefficient: float = 0.0
    placement: api.KLPlacement = "loss"
    estimator: api.KLEstimator | None = None
    target: float | None = None


@dataclass(frozen=True)
class Recipe:
    """A whole algorithm."""

    advantage: AdvantageRecipe = AdvantageRecipe()
    loss: LossRecipe = LossRecipe()
    kl: KLRecipe = KLRecipe()
    filter: api.Filter | None = None
    length_penalty: api.LengthPenalty | None = None  # with no factor, it follows the rewards' scale
    updates: int = 1  # of the weights in one pass over a step's groups
    passes: int = 1
    retire_above: float | None = None
    teacher_weight: float = 0.0
    is_supervised: bool = False  # the loss is the trained tokens' cross-entropy

    @property
    def updates_once(self) -> bool:
        """Whether every probability ratio is 1, so that no clip acts."""
        return self.updates * self.passes == 1

    @property
    def has_reference(self) -> bool:
        return self.kl.coefficient > 0

    @property
    def has_critic(self) -> bool:
        return self.advantage.type == "gae" and not self.advantage.function

    @property
    def has_kl_reward(self) -> bool:
        return self.has_reference and self.kl.placement == "reward"

    @property
    def assigns_credit(self) -> bool:
        """Whether the tokens of one episode differ in their advantages."""
        return self.has_critic or self.has_kl_reward or self.advantage.discount < 1

    @property
    def learns_only_from_advantages(self) -> bool:
        """Whether an episode whose advantage is zero is sure to have no gradient."""
        others = self.has_reference, self.has_critic, self.advantage.whiten, self.loss.entropy_bonus, self.loss.function
        return not any(others) and not self.teacher_weight and not self.is_supervised


PRESETS: dict[api.Preset, Recipe] = {
    "grpo": Recipe(),
    "dapo": Recipe(
        loss=LossRecipe(clip_high=0.28, normalization="token"),
        filter=api.Filter(),
        length_penalty=api.LengthPenalty(),
    ),
    "drgrpo": Recipe(AdvantageRecipe("drgrpo"), LossRecipe(normalization="constant")),
    "gspo": Recipe(loss=LossRecipe("gspo", clip_low=3e-4, clip_high=4e-4)),
    "cispo": Recipe(loss=LossRecipe("cispo", clip_low=1.0, clip_high=4.0, normalization="token")),
    "rloo": Recipe(AdvantageRecipe("rloo"), LossRecipe(normalization="constant"), KLRecipe(0.03, "reward")),
    "reinforce++": Recipe(
        AdvantageRecipe("reinforce", whiten=True), LossRecipe(normalization="token"), KLRecipe(0.01, "reward")
    ),
    "ppo": Recipe(AdvantageRecipe("gae", whiten=True), LossRecipe(normalization="token"), KLRecipe(0.02, "reward")),
    "sft": Recipe(AdvantageRecipe("reinforce"), LossRecipe(normalization="token")),
    "distill": Recipe(loss=LossRecipe(normalization="token")),
}


def recipe_of(spec: Spec) -> Recipe:
    """The job's algorithm."""
    algorithm = spec.algorithm
    preset = PRESETS[algorithm.name]
    if algorithm.name == "distill" and spec.rollout.samples_per_prompt == 1:  # a lone episode has no baseline
        preset = replace(preset, advantage=AdvantageRecipe("reinforce"))
    loss = _overrides(algorithm.loss)
    if algorithm.loss and algorithm.loss.token_mask:  # within its band, a token has its whole weight
        loss.setdefault("importance_cap", algorithm.loss.token_mask.high)
    only_retires = algorithm.filter and _overrides(algorithm.filter).keys() == {"retire_above"}
    recipe = Recipe(
        advantage=replace(preset.advantage, **_overrides(algorithm.advantage)),
        loss=replace(preset.loss, **loss),
        kl=replace(preset.kl, **_overrides(algorithm.kl)),
        filter=preset.filter if only_retires else algorithm.filter or preset.filter,
        teacher_weight=spec.teacher.weight if spec.teacher else 0.0,
        is_supervised=spec.is_supervised,
        passes=spec.training.passes_per_step or 1,
        retire_above=algorithm.filter.retire_above if algorithm.filter else None,
    )
    penalty = algorithm.length_penalty or preset.length_penalty
    if penalty and penalty.factor is None and not preset.length_penalty:
        penalty = penalty.model_copy(update={"factor": 1.0})
    needs_clip = not recipe.loss.function and (algorithm.name == "dapo" or recipe.loss.type != "ppo")
    usual_updates = min(_UPDATES_FOR_A_CLIP if needs_clip else 1, spec.training.prompts_per_step)
    return replace(recipe, length_penalty=penalty, updates=spec.training.updates_per_step or usual_updates)


def _overrides(section: Section | None) -> dict[str, Any]:
    return {name: value for name, value in section or () if value is not None}


def check_recipe(spec: Spec) -> None:
    """Refuses settings that contradict each other or would do nothing."""
    _check_supervised(spec)
    recipe = recipe_of(spec)
    training = spec.training
    advantage = spec.algorithm.advantage or api.Advantage()
    loss = spec.algorithm.loss or api.Loss()
    kl = spec.algorithm.kl or api.KL()
    penalty = recipe.length_penalty or api.LengthPenalty()
    clip_fields = list(loss.model_dump(include={"clip_low", "clip_high", "dual_clip"}, exclude_none=True))
    clip = f"algorithm.loss.{clip_fields[0]}" if clip_fields else None
    one_update = "with one update a step, where every probability ratio is 1"
    more_updates = "Set training.updatesPerStep to 2 or more, and promptsPerStep to at least that"
    compares = recipe.advantage.type in ("grpo", "drgrpo", "rloo") and not recipe.advantage.function
    mistakes = [
        (
            (recipe.filter or recipe.retire_above) and not spec.is_scored,
            "algorithm.filter, which dapo has too, judges a group by its rewards, and there are none. Remove it.",
        ),
        (
            spec.algorithm.name == "distill" and not spec.teacher,
            "algorithm.name is distill, but there is no teacher. Add teacher: {model: {name: ...}}.",
        ),
        (
            spec.rollout.samples_per_prompt == 1 and compares,
            f"rollout.samplesPerPrompt is 1, so the {recipe.advantage.type} advantage is always 0. Raise it, or set "
            "algorithm.advantage.type to reinforce.",
        ),
        (advantage.type and advantage.function, "algorithm.advantage has both type and function. Remove one."),
        (loss.type and loss.function, "algorithm.loss has both type and function. Remove one."),
        (clip and loss.function, f"{clip} does not apply to algorithm.loss.function. Clip in the function instead."),
        (
            recipe.updates_once and recipe.loss.type != "ppo" and not loss.function,
            f"The {recipe.loss.type} loss (algorithm.{'loss.type' if loss.type else 'name'}) has grpo's gradient "
            f"{one_update}. {more_updates}, or use grpo.",
        ),
        (recipe.updates_once and clip, f"{clip} does nothing {one_update}. {more_updates}, or remove it."),
        (
            recipe.updates_once and spec.critic and spec.critic.value_clip != api.Critic().value_clip,
            f"critic.valueClip does nothing with one update a step. {more_updates}, or remove it.",
        ),
        (
            loss.importance_cap and loss.importance_level == "none",
            "algorithm.loss.importanceCap does nothing with importanceLevel: none. Remove one.",
        ),
        (
            loss.dual_clip and recipe.loss.type == "cispo",
            "algorithm.loss.dualClip does not apply to the cispo loss. Remove it.",
        ),
        (
            kl != api.KL() and kl.coefficient is None and not recipe.has_reference,
            f"algorithm.kl needs a coefficient, because the {spec.algorithm.name} preset has none. Set one.",
        ),
        (
            recipe.kl.estimator == "k1" and recipe.kl.placement == "loss",
            "algorithm.kl.estimator is k1, whose gradient is zero on average. Use k2 or k3, or placement: reward.",
        ),
        (
            spec.reference and not recipe.has_reference,
            "reference is set, but nothing uses it. Set algorithm.kl.coefficient, or remove it.",
        ),
        (
            (spec.critic or advantage.gae_lambda is not None) and not recipe.has_critic,
            "critic and algorithm.advantage.gaeLambda serve the gae advantage. Use the ppo preset, or remove them.",
        ),
        (
            (penalty.buffer_tokens or 0) > spec.rollout.max_new_tokens,
            f"algorithm.lengthPenalty.bufferTokens is {penalty.buffer_tokens}. "
            f"Make it at most rollout.maxNewTokens, which is {spec.rollout.max_new_tokens}.",
        ),
        (
            spec.rollout.samples_per_prompt == 1
            and recipe.filter
            and recipe.filter.above is None
            and recipe.filter.below is None,
            "rollout.samplesPerPrompt is 1, so algorithm.filter would drop every group for its equal rewards. "
            "Raise it, or remove the filter.",
        ),
        (
            recipe.updates > training.prompts_per_step,
            f"training.updatesPerStep is {recipe.updates}, and each update needs a group. "
            f"Make it at most training.promptsPerStep, which is {training.prompts_per_step}.",
        ),
    ]
    for made, message in mistakes:
        if made:
            raise UserError(message)


def _check_supervised(spec: Spec) -> None:
    """Refuses what belongs to reinforcement learning in an `sft` job, and the other way round."""
    if not spec.is_supervised:
        if spec.data.completion_field or any(each.completion_field for each in spec.data.train + spec.data.eval):
            raise UserError("data.completionField is for algorithm.name: sft. For a reward's answer, set answerField.")
        return
    parts = spec.algorithm.model_dump(exclude={"name": True, "loss": {"normalization"}}, exclude_none=True)
    loss = parts.pop("loss", {})
    idle = [f"algorithm.{name}" for name in (*parts, *(f"loss.{name}" for name in loss))]
    idle += ["teacher"] * bool(spec.teacher)
    idle += ["data.truncation"] * bool(spec.data.truncation)
    idle += ["rollout.topP or topK"] * spec.rollout.is_truncated
    idle += ["rollout.replayRouting"] * spec.rollout.replay_routing
    idle += ["rollout.temperature"] * (spec.rollout.temperature != 1)
    if idle:
        raise UserError(f"{idle[0]} does not apply to sft, which learns the data's own replies. Remove it.")
    if not spec.data.train:
        raise UserError("sft needs data.train, with conversations to learn from.")
    if spec.rewards and not spec.data.eval:
        raise UserError("Under sft, rewards score only data.eval, and there is none. Remove them, or add a set.")
