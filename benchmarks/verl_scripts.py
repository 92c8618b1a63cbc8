"""How many of verl's own GRPO, PPO, RLOO and GSPO example scripts `rljob import verl` turns into valid manifests.

    python benchmarks/verl_scripts.py PATH/TO/verl [--verbose] [--keep FOLDER]

The scripts download models and start Ray, so each is run only to learn its arguments: under bubblewrap, with no
network, a read-only file system, and a PATH of a few text tools and of stand-ins that do nothing.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from rljob.cli.manifest import as_yaml
from rljob.errors import UserError
from rljob.peers.verl import import_verl

FOLDERS = ("grpo_trainer", "ppo_trainer", "rloo_trainer", "gspo_trainer", "tuning")
TEXT_TOOLS = ("awk", "basename", "cat", "date", "dirname", "env", "grep", "sed", "tr")
IDLE_TOOLS = ("conda", "hf", "huggingface-cli", "mkdir", "ray", "sleep", "tee")
# Stands in for Python and for `ray job submit`, and keeps what follows the trainer's name.
RECORDER = """#!/bin/bash
while (($#)); do
  if [[ $1 == verl.trainer.main_ppo ]]; then shift; printf '%s\\0' "$@" >"$HOME/arguments"; exit; fi
  shift
done
"""
# Vendors' set-up files, such as Ascend's, are not on this machine.
PRELUDE = 'source() { :; }; . "$0"'
SLURM = {"SLURM_JOB_NUM_NODES": "1"}


def arguments_of(script: Path) -> list[str] | None:
    """What the script passes to verl's trainer, or None if it ends without calling that."""
    with tempfile.TemporaryDirectory() as scratch:
        tools = Path(scratch, "bin")
        tools.mkdir()
        for name in TEXT_TOOLS:
            (tools / name).symlink_to(shutil.which(name))
        for name in ("python", "python3", *IDLE_TOOLS):
            (tools / name).write_text(RECORDER)
            (tools / name).chmod(0o755)
        sandbox = [shutil.which("bwrap"), "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev"]
        sandbox += ["--bind", scratch, scratch, "--chdir", scratch]
        subprocess.run(
            [*sandbox, "/bin/bash", "-c", PRELUDE, script],
            env={"PATH": str(tools), "HOME": scratch, "TMPDIR": scratch} | SLURM,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
        )
        recorded = Path(scratch, "arguments")
        if not recorded.exists():
            return None
        return recorded.read_text().replace(scratch, os.path.expanduser("~")).split("\0")[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verl", type=Path, help="a checkout of verl")
    parser.add_argument("--verbose", action="store_true", help="prints what each import names")
    parser.add_argument("--keep", type=Path, help="a folder for the manifests")
    options = parser.parse_args()
    checkout = options.verl.resolve()
    scripts = sorted(script for folder in FOLDERS for script in (checkout / "examples" / folder).rglob("*.sh"))
    totals: Counter[str] = Counter()
    valid: Counter[str] = Counter()
    named: Counter[str] = Counter()
    for script in scripts:
        name = script.relative_to(checkout / "examples")
        arguments = arguments_of(script)
        is_megatron = "megatron" in (script.name + " ".join(arguments or [script.read_text()])).lower()
        backend = "Megatron" if is_megatron else "FSDP"
        totals[backend] += 1
        try:
            if arguments is None:
                raise UserError("the script ends without calling verl.trainer.main_ppo")
            with contextlib.chdir(checkout):
                imported = import_verl(arguments)
        except UserError as error:
            print(f"{name} ({backend}): {error}")
            continue
        valid[backend] += 1
        if not is_megatron:
            named.update({note.subject for note in imported.notes})
        if options.verbose:
            print(name, *imported.notes, sep="\n  ")
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            (options.keep / f"{name.parent.name}-{name.stem}.yaml").write_text(as_yaml(imported.manifest))
    for backend, total in totals.items():
        print(f"{backend}: {valid[backend]} of {total} scripts become valid manifests ({valid[backend] / total:.0%})")
    print("Named on stderr, by the number of FSDP scripts:")
    for subject, count in named.most_common():
        print(f"{count:5} {subject}")


if __name__ == "__main__":
    main()
