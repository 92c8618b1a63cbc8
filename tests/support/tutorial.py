"""Follows docs/tutorial.md as a reader would: it saves each titled block as that file, and runs each `sh` block."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()
SECTIONS = dict(re.findall(r"^##+ (.+?)\n(.*?)(?=^##+ |\Z)", PAGE, re.MULTILINE | re.DOTALL))
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Reader:
    """Works in `tutorial/`, inside a stand-in for the clone.

    `prelude` is shell code that runs before each block. Its functions can add arguments to the page's commands.
    """

    def __init__(self, clone, prelude="", env=None):
        (clone / "charts").symlink_to(ROOT / "charts")
        self.folder = clone / "tutorial"
        self.folder.mkdir()
        self.prelude = prelude
        self.env = os.environ | (env or {})
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"

    def follow(self, *headings):
        """Saves each section's files and runs its commands. Returns what they print."""
        printed = ""
        for heading in headings:
            self.save_files(heading)
            printed += self.run_commands(heading)
        return printed

    def save_files(self, heading):
        for _, title, text in BLOCK.findall(SECTIONS[heading]):
            if title:
                (self.folder / title).write_text(text)

    def run_commands(self, heading):
        return "".join(self.run(text) for language, _, text in BLOCK.findall(SECTIONS[heading]) if language == "sh")

    def run(self, commands):
        shell = ["bash", "-euo", "pipefail", "-c", f"{self.prelude}\n{commands}"]
        done = subprocess.run(
            shell, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert done.returncode == 0, f"{commands}\n{done.stdout[-6000:]}"
        return done.stdout


def shown(heading):
    """The lines of output that a section shows, without those that stand for a cut."""
    blocks = [text for language, _, text in BLOCK.findall(SECTIONS[heading]) if language == "text"]
    return [line for text in blocks for line in text.splitlines() if line != "..."]
