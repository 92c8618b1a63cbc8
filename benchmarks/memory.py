"""Whether memory stays flat over a long run of a small model, with evaluations and checkpoints on the way."""

import argparse
import contextlib
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.runs import Command, write_job
from support.tiny import write_model

ALLOWED_GROWTH = 1.05
ALLOWED_NOISE = 2 * 2**20  # two versions of this model's weights
PARTS = {"ray::ProducerActor": "producer", "ray::ConsumerActor": "consumer", "-m rljob run": "driver"}


def resident(command: Command) -> Counter[str]:
    """Bytes by part: each process's own memory, and the objects in the store as the raylet reports them."""
    sizes = Counter[str]()
    for process in (psutil.Process(command.process.pid), *command.descendants()):
        with contextlib.suppress(psutil.Error, FileNotFoundError, KeyError):
            title = " ".join(process.cmdline())
            part = next((part for mark, part in PARTS.items() if mark in title), "Ray and rewards")
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            sizes[part] += int(status["RssAnon"].split()[0]) * 1024
            if found := re.search(r"raylet/raylet .*--log_dir=(\S+)", title):
                state = Path(found[1], "debug_state.txt").read_text()
                sizes["object store"] = sum(map(int, re.findall(r"- pinned objects size: (\d+)", state)))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    samples = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = write_job(
            folder,
            write_model(folder / "model"),
            data={"eval": [{"name": "test", "rows": [{"prompt": "11 + 1?"}] * 4}]},
            training={"steps": steps, "learningRate": 1e-5},
            evaluation={"everySteps": 50},
            checkpoint={"everySteps": 50},
        )
        metrics = folder / "run/metrics.jsonl"
        with Command(
            folder, "run", job, "--output", "run", env={"RAY_debug_dump_period_milliseconds": "500"}
        ) as command:
            command.until(metrics.exists)
            while (step := metrics.read_bytes().count(b"\n")) < steps * 0.99 and command.process.poll() is None:
                samples.append((step / steps, resident(command)))
                time.sleep(0.5)
            command.finish()
    flat = True
    print("Median MiB in the second and in the last tenth of the run")
    for part in samples[-1][1]:
        early, late = (
            statistics.median(sizes[part] for done, sizes in samples if start <= done < start + 0.1)
            for start in (0.1, 0.9)
        )
        flat &= late <= max(early * ALLOWED_GROWTH, early + ALLOWED_NOISE)
        print(f"{part:16} {early / 2**20:7.1f} {late / 2**20:7.1f}")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
