"""What a release promises. `PYTHONPATH=tests python -m support.released` stores it under tests/releases."""

import json
import os
import re
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import typer

import rljob
from rljob.cli import app
from support.runs import Command, write_job

ROOT = Path(__file__).parents[2]
RELEASES = ROOT / "tests/releases"
USER_CODE = '''\
import rljob


@rljob.tool
def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


class Again(rljob.Environment):
    def reset(self, row):
        return [{"role": "user", "content": row["prompt"]}]

    def step(self, text):
        return [{"role": "user", "content": "Again."}], len(text) / 100, False


def score(completion, row, answer, messages, tokens, stop_reason):
    rljob.stats.scalar("characters", len(completion))
    return {"reward": sum(map(ord, completion)) % 7 / 7, "tokens": len(tokens)}
'''


def public_names():
    """The two pages are generated from the code, and `make lint` holds them to it."""

    def quoted(page, pattern):
        return sorted(set(re.findall(pattern, (ROOT / "docs" / page).read_text(), re.MULTILINE)))

    commands = typer.main.get_command(app).commands.items()
    return {
        "fields": quoted("fields.md", r"^\| `([^`]+)`"),
        "stats and metrics": quoted("metrics.md", r"(?:^\| `|`(?=rljob_))([^`]+)`"),
        "options": sorted(f"{name} {flag}" for name, each in commands for own in each.params for flag in own.opts),
        "python": [*sorted(rljob.__all__), *(f"stats.{name}" for name in rljob.stats.__all__)],
    }


def own_hub(folder):
    """The stored job names a hub model, so that no path of the machine that ran it is in its folder."""
    return {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


def _write_folders(folder):
    from support.tiny import write_model

    model, commit = folder / "hub/models--example--tiny", "0" * 40
    write_model(model / "snapshots" / commit, hidden_size=8, intermediate_size=8, head_dim=2)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    job = write_job(
        folder,
        "example/tiny",
        USER_CODE,
        agent={"environment": {"class": "scoring:Again"}, "maxTurns": 2},
        data={"eval": [{"name": "test", "rows": [{"prompt": "11 + 1?", "answer": "12"}]}]},
        algorithm={"name": "ppo"},
        rollout={"samplesPerPrompt": 2},
        training={"steps": 2},
    )
    Command(folder, "run", job, "--output=run", env=own_hub(folder)).finish()
    sweep = ["--set=kind=RLProfile", "--set=sweep={warmups: 0, repeats: 1}"]
    Command(folder, "profile", job, "--output=sweep", *sweep, env=own_hub(folder)).finish()
    summary = folder / "sweep/profile.json"
    summary.write_text(summary.read_text().replace(f"{folder}{os.sep}", ""))


def store(release):
    for manifest in (ROOT / "examples").rglob("*.yaml"):
        (target := release / manifest.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(manifest, target)
    (release / "names.json").write_text(json.dumps(public_names(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as name:
        _write_folders(Path(name).resolve())
        shutil.copytree(name, release / "stored", ignore=shutil.ignore_patterns("command-*", "__pycache__", ".locks"))


if __name__ == "__main__":
    store(RELEASES / version("rljob"))
