"""Whether `rljob run` reports the same numbers under every layout, and wherever the other roles are.

One seeded synchronous step of a two-layer model for each.
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.runs import Command, read_log, write_job
from support.tiny import write_model

TOLERANCE = 1e-4


def ranks(count: int, **parallelism: int) -> dict:
    return {"consumers": {"replicas": count, "parallelism": parallelism}}


PPO = {"algorithm": {"name": "ppo", "kl": {"coefficient": 0.1}}, "training": {"steps": 2, "promptsPerStep": 6}}
# The first job of each set is what the others must equal.
SETS = [
    {
        "1 rank": {},
        "data 2": ranks(2),
        "data 3": ranks(3),
        "tensor 2": ranks(2, tensor=2),
        "pipeline 2": ranks(2, pipeline=2),
        "sequence 2": ranks(2, sequence=2),
        "data 2 x tensor 2": ranks(4, tensor=2),
        "tensor 2 x pipeline 2": ranks(4, tensor=2, pipeline=2),
    },
    {
        "PPO": PPO,
        "PPO, colocated": PPO | {"producers": {"colocate": True}},
        "PPO, roles apart": PPO | {"reference": {"role": {}}, "critic": {"role": {"replicas": 2}}},
    },
]


def last_line(folder: Path, model: str, sections: dict) -> dict:
    usual = {"rollout": {"maxStaleness": 0}, "training": {"steps": 1, "promptsPerStep": 6}}
    Command(folder, "run", write_job(folder, model, **usual | sections), "--output", "run").finish(seconds=900)
    line = read_log(folder / "run")[-1]
    return {key: line[key] for key in ("grad_norm", "entropy/avg", "critic/grad_norm", "kl/avg") if key in line}


def main() -> None:
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        model = write_model(Path(name, "model"))
        for jobs in SETS:
            first = None
            for label, sections in jobs.items():
                found = last_line(Path(name, label), model, sections)
                first = first or found
                gap = max(abs(found[key] / value - 1) for key, value in first.items())
                worst = max(worst, gap)
                print(f"{label}: grad_norm {found['grad_norm']:.6f}, largest relative gap {gap:.1e}", flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
