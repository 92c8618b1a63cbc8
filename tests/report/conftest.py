import json
import random

import pytest

from rljob.driver.run_folder import RunFolder
from rljob.stats.summary import Spans
from rljob.stats.timeline import TRACE, Timeline
from support.tiny import make_spec


def jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def step_line(step, reward, **more):
    """Of a healthy run that waits for its producers."""
    times = {"time/step": 10, "time/train": 4, "time/consumer_idle": 6, "time/generate": 5, "time/score": 0.1}
    rewards = {"reward/avg": reward, "reward/min": 0, "reward/max": 1}
    others = {"entropy/avg": 1.5, "grad_norm": 0.5, "loss": 0, "groups/trained": 2, "tokens/generated": 100}
    return {"step": step, **rewards, **times, **others, **more}


def write_run(location, means=None, extra=None, episodes=None, spans=(), finished=True, **sections):
    """`extra` has more stats by step, `episodes` the lines of each file, and a span is (process, phase, start, end)."""
    if means is None:
        noise = random.Random(0)
        means = [0.1 + step / 40 + noise.uniform(-0.05, 0.05) for step in range(30)]
    run = RunFolder(str(location))
    run.claim(make_spec(**{"training": {"steps": 30}} | sections), "fingerprint", 0)
    lines = [step_line(step, reward, **(extra or {}).get(step, {})) for step, reward in enumerate(means, 1)]
    run.root.write("metrics.jsonl", jsonl(lines))
    for name, some in (episodes or {}).items():
        run.root.write(f"episodes/{name}.jsonl", jsonl(some))
    if spans:
        timeline = Timeline(len(spans))
        for process, phase, start, end in spans:
            timeline.merge(Spans({(process, phase): [(start, end)]}))
        run.root.write(TRACE, timeline.render())
    if finished:
        run.finish(len(means), 2 * len(means))
    return str(location)


@pytest.fixture(scope="session")
def run_folder():
    return write_run


@pytest.fixture(scope="session")
def episode():
    """`episode(reward, *texts)` is a line of `episodes/`, in which the user and the model take turns."""

    def make(reward, *texts, **fields):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        about = {"step": 1, "source": "sums", "row": 0, "outcome": "trained"}
        return {
            "messages": messages,
            "reward": reward,
            "reward_parts": {},
            "stop_reason": "end",
            "rljob": about,
        } | fields

    return make
