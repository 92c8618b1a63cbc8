"""Teaches SmolLM2 a tool call by SFT, raises its reward by RL, and distils the result into a fresh student.

Half of the demonstrations call the tool, and the others answer from the head, which this model cannot do. So SFT shows
it how to call, and RL has to find that it should.
"""

import argparse
import json
import random
import statistics
import sys
from pathlib import Path

import rljob

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = '''
def times(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One.
        b: Two.
    """
    return a * b
'''


def rows(count: int, seed: int, demonstrated: bool = False) -> list[dict]:
    numbers = random.Random(seed)
    made = []
    for index in range(count):
        a = numbers.randrange(13, 100)
        b = numbers.randrange(13, 100)
        messages: list[dict] = [{"role": "user", "content": f"What is {a} times {b}?"}]
        if demonstrated and index % 2:
            call = {"type": "function", "function": {"name": "times", "arguments": {"a": a, "b": b}}}
            messages += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": str(a * b)},
            ]
        if demonstrated:
            messages.append({"role": "assistant", "content": f"It is {a * b}."})
        made.append({"prompt": messages, "answer": str(a * b)})
    return made


def train(folder: Path, name: str, model: str, **sections: object) -> list[dict]:
    spec = {
        "model": {"name": model},
        "code": {"files": {"arithmetic.py": TOOL}},
        "agent": {"tools": [{"function": "arithmetic:times"}], "maxTurns": 2},
        "tracking": {"episodes": {"everySteps": 1}},
    }
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec | sections}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.yaml").write_text(json.dumps(job))
    rljob.run(folder / f"{name}.yaml", output=str(folder / name))
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


def mean(lines: list[dict], key: str) -> float:
    return statistics.fmean(line[key] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the three runs, whose episodes are worth reading")
    folder = parser.parse_args().folder.resolve()
    scored = {"rewards": [{"type": "math"}], "evaluation": {"temperature": 1}}
    held_out = [{"name": "held", "rows": rows(32, seed=1)}]

    sft = train(
        folder,
        "sft",
        MODEL,
        algorithm={"name": "sft"},
        data={"train": [{"rows": rows(96, seed=0, demonstrated=True)}], "eval": held_out},
        rollout={"maxNewTokens": 48},
        training={"epochs": 1, "promptsPerStep": 4, "learningRate": 1e-4, "schedule": {"type": "linear"}},
        **scored,
    )
    rl = train(
        folder,
        "rl",
        str(folder / "sft/model"),
        data={"train": [{"rows": rows(64, seed=2)}], "eval": held_out},
        rollout={"maxNewTokens": 48, "samplesPerPrompt": 6},
        training={"steps": 5, "promptsPerStep": 3, "learningRate": 1e-5},
        **scored,
    )
    student = train(
        folder,
        "student",
        MODEL,
        algorithm={"name": "distill"},
        teacher={"model": {"name": str(folder / "rl/model")}},
        data={"train": [{"rows": rows(128, seed=3)}]},
        rollout={"maxNewTokens": 48, "samplesPerPrompt": 1},
        training={"steps": 16, "promptsPerStep": 6, "learningRate": 3e-5},
    )
    calls = [line["eval/held/tool_calls/avg"] - line["eval/held/tool_errors/avg"] for line in (sft[0], sft[-1])]
    rewards = [line["eval/held/reward/avg"] for line in (rl[0], rl[-1])]
    kl = [mean(student[:2], "teacher_kl/avg"), mean(student[-4:], "teacher_kl/avg")]
    print(f"SFT: working tool calls in an episode, {calls[0]:.2f} -> {calls[1]:.2f}")
    print(f"RL: held-out reward, {rewards[0]:.2f} -> {rewards[1]:.2f}")
    print(f"Distillation: KL from the teacher, {kl[0]:.2f} -> {kl[1]:.2f}")
    sys.exit(not (calls[1] > calls[0] and rewards[1] > rewards[0] and kl[1] <= kl[0] / 2))


if __name__ == "__main__":
    main()
