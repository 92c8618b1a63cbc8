"""The stats that the driver reads off groups, and those that it derives from others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import comb, inf, prod
from typing import get_args

import numpy as np

from rljob.core.episode import Group, StopReason
from rljob.driver.buffer import Outcome, TrainingStep
from rljob.processes import peak_resident_bytes
from rljob.stats.summary import Stats
from rljob_api.job import Spec


def step_values(stats: Stats) -> dict[str, float]:
    """A step's line of `metrics.jsonl`, from all that was recorded for it."""
    values = stats.flatten()

    def derive(key: str, part: str, *whole: str, most: float = inf) -> None:
        if part in values and (divisor := prod(values.get(each, 0) for each in whole)):
            values[key] = min(most, values[part] / divisor)

    derive("throughput/generated", "tokens/generated", "time/step")
    derive("throughput/packed", "tokens/packed", "time/train")
    derive("flops/utilization", "flops/step", "flops/peak", "time/train")
    derive("idle/consumer", "time/consumer_idle", "time/step", most=1)
    derive("idle/producer", "time/producer_idle", "time/step", most=1)
    for key in [key for key in values if key.startswith("accelerators/")]:
        values[key.replace("accelerators/", "accelerator_seconds/", 1)] = values[key] * values["time/step"]
    values["memory/driver_peak_bytes"] = peak_resident_bytes()
    return dict(sorted(values.items()))


def step_stats(step: TrainingStep, spec: Spec) -> Stats:
    """The stats of a step's groups, the filtered ones included."""
    groups = [*step.groups, *step.filtered]
    stats = _episode_stats(groups)
    if len(spec.data.train) > 1:
        for group in groups:
            stats.spread(f"source/{group.prompt.source}/reward", [episode.reward for episode in group.episodes])
            stats.total(f"source/{group.prompt.source}/groups", 1)
    stats.spread("staleness", [step.number - 1 - min(group.versions) for group in step.groups])
    for outcome in get_args(Outcome):
        stats.total(f"groups/{outcome}", sum(entry.outcome == outcome for entry in step.entries))
    return stats


def _episode_stats(groups: Sequence[Group]) -> Stats:
    stats = Stats()
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [episode.length for episode in episodes]
    stats.spread("reward", [episode.reward for episode in episodes])
    stats.average("accuracy", [episode.is_correct for episode in episodes if episode.is_correct is not None])
    stats.spread("length", lengths)
    stats.spread("prompt_length", [len(group.prompt_tokens) for group in groups])
    stats.total("episodes", len(episodes))
    stats.total("tokens/generated", lengths)
    stats.average("group_reward_std", [np.std([episode.reward for episode in group.episodes]) for group in groups])
    parts = defaultdict(list)
    for episode in episodes:
        for name, score in episode.reward_parts.items():
            parts[name].append(score)
    for name, scores in parts.items():
        stats.spread(f"reward/{name}", scores)
    for reason in StopReason:
        stats.average(f"stop/{reason}", [episode.stop_reason == reason for episode in episodes])
    for group in groups:
        stats.merge(group.stats)
    return stats


def evaluation_stats(group: Group) -> Stats:
    """The stats of one evaluated prompt, with the unbiased estimate of pass@k."""
    stats = _episode_stats([group])
    stats.total("groups/failed", 0)
    samples = len(group.episodes)
    verdicts = Counter(episode.is_correct for episode in group.episodes)
    if samples > 1 and not verdicts[None]:
        for k in {samples, *(2**power for power in range(samples.bit_length()))}:
            stats.average(f"pass@{k}", 1 - comb(verdicts[False], k) / comb(samples, k))
    return stats
