"""How right the planner and the memory estimate are, against real runs of every setup that the sweep ranks.

A model of 17M parameters trains on two ranks, under three layouts and two micro-batch sizes.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from rljob.driver.preflight import preflight
from rljob.profiler.capacity import needs
from rljob.profiler.gauge import gib
from rljob_api.manifest import load_job

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.runs import Command, read_log, write_job
from support.tiny import write_model

TARGETS = {"choice": 0.10, "step time": 0.25, "memory": 0.25}
ACTORS = {"producer": "ray::ProducerActor", "consumer": "ray::ConsumerActor"}
REWARD = "import random\n\ndef score(completion):\n    return random.random()\n"
SIZE = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128}


def train(folder: Path, job: Path, overrides: list[str]) -> tuple[float, dict[str, int]]:
    """The median step after the first two, and the kernel's record of each role's largest resident size."""
    folder.mkdir()
    peaks = dict.fromkeys(ACTORS, 0)
    with Command(folder, "run", job, "--output", "run", *(f"--set={each}" for each in overrides)) as command:
        command.until(lambda: read_log(folder / "run"))
        workers = {process: role for role, title in ACTORS.items() for process in command.descendants(title)}

        def has_ended() -> bool:
            for process, role in workers.items():
                with contextlib.suppress(OSError, IndexError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[role] = max(peaks[role], int(status.split("VmHWM:")[1].split()[0]) * 1024)
            return command.process.poll() is not None

        command.until(has_ended, seconds=1800)
        command.finish()
    return statistics.median(line["time/step"] for line in read_log(folder / "run")[2:]), peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--staleness", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 512], help="of a micro-batch")
    parser.add_argument("--layouts", nargs="+", default=["data", "tensor", "pipeline"], help="or sequence")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = write_job(
            folder,
            write_model(folder / "model", num_hidden_layers=options.layers, **SIZE),
            REWARD,
            rollout={"samplesPerPrompt": 4, "maxNewTokens": 24, "maxStaleness": options.staleness},
            training={"steps": options.steps, "promptsPerStep": 4, "learningRate": 1e-6},
            consumers={"replicas": 2},
        )
        layouts = [{name: 2} for name in options.layouts]
        sweep = {"maxTokensPerMicrobatch": options.sizes, "layouts": layouts, "phases": ["generate", "train"]}
        sweep |= {"warmups": 2, "repeats": 12}  # steps of a second or two differ by a third among themselves
        arguments = ["--output=sweep", "--set=kind=RLProfile", f"--set=sweep={sweep}"]
        print(Command(folder, "profile", job, *arguments).finish(seconds=1800).stdout, flush=True)
        steps, errors = [], {"step time": [], "memory": []}
        print(f"{'layout':12} micro-batch  step: predicted, measured  memory: estimated, measured")
        for row in json.loads((folder / "sweep/profile.json").read_text())["ranking"]:
            layout, size = row["consumers"]["layout"], row["maxTokensPerMicrobatch"]
            overrides = [f"consumers.parallelism.{key}={value}" for key, value in layout.items() if key != "data"]
            overrides.append(f"training.maxTokensPerMicrobatch={size}")
            manifest = folder / "sweep/job.yaml"  # the first row is this file as it stands
            step, peaks = train(folder / f"rank-{row['rank']}", manifest, overrides if steps else [])
            plan = preflight(load_job(manifest, overrides).spec, None)
            estimates = {need.role: need.estimate.peak for need in needs(plan, local=True)}
            steps.append(step)
            errors["step time"].append(row["stepSeconds"] / step - 1)
            errors["memory"] += [estimates[role] / peak - 1 for role, peak in peaks.items()]
            memory = "; ".join(f"{role} {gib(estimates[role])}, {gib(peak)}" for role, peak in peaks.items())
            print(
                f"{max(layout, key=layout.get):12} {size:11}  {row['stepSeconds']:.2f} s, {step:.2f} s  {memory}",
                flush=True,
            )
    found = {"choice": steps[0] / min(steps) - 1} | {key: max(values, key=abs) for key, values in errors.items()}
    for key, error in found.items():
        print(f"{key}: off by {error:+.0%} at worst (target {TARGETS[key]:.0%})")
    sys.exit(any(abs(error) > TARGETS[key] for key, error in found.items()))


if __name__ == "__main__":
    main()
