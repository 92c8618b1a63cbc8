"""Names a run's bottleneck and checks its health, from the lines of `metrics.jsonl`."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from rljob_api.driver import Diagnosis, Finding
from rljob_api.job import Spec

Line = Mapping[str, float | None]
Words = tuple[str, str, str]  # a finding's title, figures and remedy

WINDOW = 5  # steps that make a trend
REMEMBERED = 200  # steps, besides the first window
RECENT = 20  # steps that name the bottleneck
COMPARED = 50  # steps among which one is odd
MARGIN = 1.5  # the factor within which a figure ties with its threshold
CAUSES = ("generation", "rewards", "tools", "filter", "weights", "training", "checkpoints", "none")  # bottleneck codes
_FEWER_UPDATES = "Raise training.promptsPerStep, or train with model.lora."


def diagnose(lines: Sequence[Line], spec: Spec | None = None, last: Diagnosis | None = None) -> Diagnosis:
    """The bottleneck and the warnings of the recent steps.

    With the spec, remedies fit the job better. With the `last` diagnosis, a near-tie leaves its bottleneck in place.
    """
    steps = relevant(lines)
    if not steps:
        return Diagnosis()
    warnings = [_finding(code, *words) for code, check in CHECKS.items() if (words := check(steps))]
    if spec and spec.is_supervised:  # nothing is sampled, and entropy follows the data's
        warnings = [each for each in warnings if not each.code.startswith("entropy_")]
    # The first step also waits for the producers to start, so what it alone has said is not held.
    history = steps[1:] or steps
    held = last.bottleneck.title if last and last.bottleneck and len(history) > 1 else None
    bottleneck = _bottleneck(history, spec, held)
    if held and bottleneck.title != held:
        bottleneck = _bottleneck(history, spec, None)
    return Diagnosis(bottleneck=bottleneck, warnings=warnings)


def relevant(lines: Sequence[Line]) -> list[Line]:
    """The lines that `diagnose` reads."""
    steps = [line for line in lines if line.get("time/step")]
    return steps[:WINDOW] + steps[WINDOW:][-REMEMBERED:]


def usual_steps(steps: Sequence[Line]) -> list[Line]:
    """The recent steps, less the odd ones, such as those that waited for a recovery or for lost producers.

    A step is odd if it took over twice as long as all but a tenth of the others. Long steps that come more often than
    that, as when groups arrive in bursts, are the run's real pace.
    """
    compared = steps[-COMPARED:]
    longest = sorted((line["time/step"] or 0 for line in compared), reverse=True)
    odd_at_most = min(len(compared) // 3, max(2, len(compared) // 10))
    return [line for line in compared if (line["time/step"] or 0) <= 2 * longest[odd_at_most]][-RECENT:]


def _finding(code: str, title: str, figures: str, remedy: str) -> Finding:
    return Finding(code=code, title=title, figures=figures, remedy=remedy)


def _bottleneck(history: Sequence[Line], spec: Spec | None, favoured: str | None) -> Finding:
    """The first cause that applies. A near-tie goes to the one whose title is `favoured`."""
    steps = usual_steps(history)

    def share(key: str) -> float:
        return min(1, _sum(steps, key) / _sum(steps, "time/step"))

    def holds(title: str, figure: float, threshold: float) -> bool:
        """For a cause that does not compete with the later ones, and so is named as soon as it applies."""
        return figure * (MARGIN if title == favoured else 1) > threshold

    def over(title: str, figure: float, threshold: float) -> bool:
        return holds(title, figure, threshold * (1 if favoured in (None, title) else MARGIN))

    saving = _saving_share(history)
    if holds("Checkpoints", saving, 0.25):
        remedy = "Save and export less often, or use faster storage."
        return _finding("checkpoints", "Checkpoints", f"saving takes {saving:.0%} of the time", remedy)
    publishing = share("time/publish_wait")
    if holds("Weight updates", publishing, 0.25):
        figures = f"publishing holds consumers up for {publishing:.0%} of the time"
        return _finding("weights", "Weight updates", figures, _FEWER_UPDATES)
    waiting = share("time/consumer_idle")
    resting = share("time/producer_idle")
    training = share("time/train")
    if spec and spec.is_supervised:
        if over("Waiting", waiting, training):
            figures = f"consumers wait for tokenising or an evaluation {waiting:.0%} of the time"
            return _finding("generation", "Waiting", figures, "Evaluate less often, or give the driver a faster CPU.")
        return _finding("training", "Training", f"it takes {training:.0%} of the time", "Add consumers.")
    colocated = bool(spec and spec.producers.colocate)
    synchronous = colocated or bool(spec and spec.staleness_bound == 0)
    if not synchronous and holds("None", 0.15, max(waiting, resting)):
        figures = "neither consumers nor producers are idle for long"
        return _finding("none", "None", figures, "To go faster, add to both.")
    overlap = ""
    if synchronous and not colocated:
        overlap = " With rollout.maxStaleness: 1, training and generation would overlap."
    # Where both sides are idle for long, more consumers would only wait too.
    if over("Training", training if synchronous else min(resting, training / 2), waiting):
        idle = f", and producers are idle for {resting:.0%}" if resting and not colocated else ""
        remedy = "Add consumers." if colocated else "Add consumers, or save on producers."
        return _finding("training", "Training", f"it takes {training:.0%} of the time{idle}", remedy + overlap)

    def late_groups(code: str, title: str, why: str, remedy: str) -> Finding:
        return _finding(code, title, f"consumers wait for groups {waiting:.0%} of the time{why}", remedy + overlap)

    seconds = {phase: _usual(steps, f"time/{phase}") for phase in ("generate", "tools", "score", "publish", "load")}
    more = "Add consumers, which also generate" if colocated else "Add producers"
    updating = seconds["publish"] + seconds["load"]
    slowest_phase = max(seconds["generate"], seconds["tools"], seconds["score"])
    if over("Weight updates", updating, max(0.5 * _mean(steps, "time/consumer_idle"), slowest_phase)):
        why = f", and each update takes {_duration(updating)}"
        return late_groups("weights", "Weight updates", why, _FEWER_UPDATES)
    if over("Rewards", seconds["score"], max(seconds["generate"], seconds["tools"])):
        remedy = "Make the slowest reward faster, or give it more concurrency or CPUs."
        why = f", and scoring an episode takes {_duration(seconds['score'])}"
        return late_groups("rewards", "Rewards", why, remedy)
    if over("Tools", seconds["tools"], seconds["generate"]):
        remedy = "Make tools and the environment faster, or lower agent.maxTurns."
        return late_groups("tools", "Tools", f", and an episode waits {_duration(seconds['tools'])} for them", remedy)
    dropped = _ratio(steps, ["groups/filtered"], ["groups/filtered", "groups/trained"])
    if over("Filtering", dropped, 0.5):
        remedy = f"{more}, or use prompts that the model solves some of the time."
        return late_groups("filter", "Filtering", f", and {dropped:.0%} of groups are dropped", remedy)
    if not synchronous and over("Long episodes", resting, 0.25):
        remedy = "Raise rollout.maxStaleness, set rollout.whenStale to mask, or lower rollout.maxNewTokens."
        return late_groups("generation", "Long episodes", f", while producers are idle for {resting:.0%}", remedy)
    return late_groups("generation", "Generation", "", f"{more}, or lower rollout.maxNewTokens.")


def _saving_share(history: Sequence[Line]) -> float:
    """Saves are too rare for the recent steps to tell. The longest is left out, as it may be a single export."""
    steps = sorted(history, key=lambda line: _sum([line], "time/checkpoint"))[:-1] or history
    return min(1, _ratio(steps, ["time/checkpoint"], ["time/step"]))


def _non_finite(steps: Sequence[Line]) -> Words | None:
    recent = steps[-WINDOW:]
    skipped = _sum(recent, "steps/skipped")
    if not skipped:
        return None
    remedy = "Lower training.learningRate, and find the tensor with tracking.trace.tensorSteps."
    figures = f"{skipped:.0f} of the last {len(recent)} steps had an update that was not applied"
    return "Non-finite gradients", figures, remedy


def _no_signal(steps: Sequence[Line]) -> Words | None:
    recent = steps[-WINDOW:]
    no_signal = _ratio(recent, ["groups/no_advantage", "groups/filtered"], ["groups/trained", "groups/filtered"])
    if len(recent) < WINDOW or no_signal < 0.9:
        return None
    solved = _mean(recent, "accuracy") > 0.5
    remedy = "Use harder prompts." if solved else "Read episodes/ to check the reward, or use easier prompts."
    return "Little to learn from", f"{no_signal:.0%} of groups are filtered or have no advantage", remedy


def _reward_collapse(steps: Sequence[Line]) -> Words | None:
    rewards = _series(steps, "reward/avg")
    if len(rewards) < 2 * WINDOW:
        return None
    *earlier, now = (statistics.fmean(rewards[end - WINDOW : end]) for end in range(WINDOW, len(rewards) + 1))
    best = max(earlier)
    lows = _series(steps, "reward/min") or rewards
    # Medians, so that one outlying episode does not hide a fall.
    floor = min(now, statistics.median(lows[:WINDOW]), statistics.median(lows[-WINDOW:]))
    ceiling = max(_series(steps, "reward/max") + rewards)
    middle = (best + now) / 2
    # Rewards between these bounds can have no greater variance (Bhatia and Davis). Groups are the independent samples.
    groups = max(WINDOW, _sum(steps[-WINDOW:], "groups/trained", "groups/filtered"))
    noise = math.sqrt(2 * abs((middle - floor) * (ceiling - middle)) / groups)
    if best - now <= max(0.5 * (best - floor), 4 * noise, 1e-6 * abs(best)):
        return None
    remedy = "Fork an earlier checkpoint with checkpoint.resumeFrom and a lower training.learningRate."
    return "The reward has collapsed", f"from {best:.3g} to {now:.3g}", remedy


def _entropy_collapse(steps: Sequence[Line]) -> Words | None:
    first, now = _first_and_now(steps, "entropy/avg")
    if not now < min(0.1 * first, 0.1):
        return None
    # With one update a step the ratio is 1, so the clip never acts, and a wider one would change nothing.
    setting = "clipHigh" if _sum(steps[-WINDOW:], "clip_fraction") else "entropyBonus"
    remedy = f"Unless it has learnt the task, lower training.learningRate or raise algorithm.loss.{setting}."
    return "Entropy has collapsed", f"from {first:.2g} to {now:.2g}, so the model has stopped exploring", remedy


def _entropy_explosion(steps: Sequence[Line]) -> Words | None:
    first, now = _first_and_now(steps, "entropy/avg")
    if not now > max(3 * first, 3):
        return None
    remedy = "Read episodes/, and lower training.learningRate or algorithm.loss.entropyBonus."
    return "Entropy has soared", f"from {first:.2g} to {now:.2g}, which often means nonsense", remedy


def _logprob_gap(steps: Sequence[Line]) -> Words | None:
    first, now = _first_and_now(steps, "logprob_gap/avg")
    if not (now > 0.5 or now > max(3 * first, 0.1)):
        return None
    remedy = "Lower rollout.maxStaleness or training.learningRate, and check rollout.engineArgs."
    return "Engine and trainer disagree", f"by {now:.2g} on a token's log-probability ({first:.2g} at first)", remedy


def _failing_rewards(steps: Sequence[Line]) -> Words | None:
    recent = steps[-WINDOW:]
    errors = {key: _sum(recent, key) for line in recent for key in line if key.startswith("reward_errors/")}
    count = sum(errors.values())
    if count <= max(2, 0.05 * _sum(recent, "groups/trained", "groups/filtered")):
        return None
    name = max(errors, key=lambda key: errors[key]).partition("/")[2]
    remedy = "The log counts each cause. Fix the reward, or raise its timeoutSeconds."
    figures = f"{count:.0f} calls in {len(recent)} steps, most of them of {name}, and each cost a try"
    return "Rewards are failing", figures, remedy


def _failing_groups(steps: Sequence[Line]) -> Words | None:
    failed = _ratio(steps[-WINDOW:], ["groups/failed"], ["groups/failed", "groups/trained", "groups/filtered"])
    if failed <= 0.05:
        return None
    remedy = "Fix the cause, which the log names."
    return "Prompts are being given up", f"{failed:.0%} failed on every try", remedy


def _failing_episodes(steps: Sequence[Line]) -> Words | None:
    failed = _ratio(steps[-WINDOW:], ["episodes/retried"], ["episodes/retried", "episodes"])
    if len(steps) < WINDOW or failed <= 0.1:
        return None
    remedy = "The log names the causes. Give those that are the model's doing a low reward, or it cannot unlearn them."
    return "Episodes are failing", f"{failed:.0%} of tries failed, and were played again", remedy


def _stale_tokens(steps: Sequence[Line]) -> Words | None:
    stale = _ratio(steps[-WINDOW:], ["tokens/stale"], ["tokens/generated"])
    if len(steps) < WINDOW or stale <= 0.25:
        return None
    return "Tokens are too old", f"{stale:.0%} were past the bound, and got no loss", "Raise rollout.maxStaleness."


def _failing_tools(steps: Sequence[Line]) -> Words | None:
    failed = _ratio(steps[-WINDOW:], ["tool_errors/avg"], ["tool_calls/avg"])
    if len(steps) < WINDOW or failed <= 0.5:
        return None
    remedy = "Read episodes/ to see if the tool or the model is at fault."
    return "Tools are failing", f"{failed:.0%} of calls", remedy


def _cut_off(steps: Sequence[Line]) -> Words | None:
    limits = {"stop/max_new_tokens": "rollout.maxNewTokens", "stop/max_episode_tokens": "rollout.maxEpisodeTokens"}
    shares = {limit: _mean(steps[-WINDOW:], key) for key, limit in limits.items()}
    if len(steps) < WINDOW or sum(shares.values()) <= 0.5:
        return None
    remedy = f"Raise {max(shares, key=lambda limit: shares[limit])}, or set algorithm.lengthPenalty."
    return "Episodes are cut off", f"{sum(shares.values()):.0%} reach a limit on tokens", remedy


CHECKS: dict[str, Callable[[Sequence[Line]], Words | None]] = {  # by the code of their warning
    "non_finite": _non_finite,
    "reward_collapse": _reward_collapse,
    "failing_rewards": _failing_rewards,
    "failing_groups": _failing_groups,
    "failing_episodes": _failing_episodes,
    "logprob_gap": _logprob_gap,
    "entropy_collapse": _entropy_collapse,
    "entropy_explosion": _entropy_explosion,
    "no_signal": _no_signal,
    "failing_tools": _failing_tools,
    "cut_off": _cut_off,
    "stale_tokens": _stale_tokens,
}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.095 else f"{seconds * 1000:.2g} ms"


def _series(steps: Sequence[Line], key: str) -> list[float]:
    return [value for line in steps if (value := line.get(key)) is not None and math.isfinite(value)]


def _sum(steps: Sequence[Line], *keys: str) -> float:
    return sum(sum(_series(steps, key)) for key in keys)


def _mean(steps: Sequence[Line], key: str) -> float:
    return statistics.fmean(_series(steps, key) or [0])


def _usual(steps: Sequence[Line], key: str) -> float:
    """The mean without the two highest: a new producer's first episodes also wait for its rewards to start."""
    values = sorted(_series(steps, key))
    return statistics.fmean(values[: len(values) - min(2, len(values) // 3)] or [0])


def _ratio(steps: Sequence[Line], parts: list[str], whole: list[str]) -> float:
    total = _sum(steps, *whole)
    return _sum(steps, *parts) / total if total else 0


def _first_and_now(steps: Sequence[Line], key: str) -> tuple[float, float]:
    """Medians of the first and the latest window. NaN, which passes every check, if there are too few steps."""
    values = _series(steps, key)
    if len(values) < WINDOW:
        return math.nan, math.nan
    return statistics.median(values[:WINDOW]), statistics.median(values[-WINDOW:])
