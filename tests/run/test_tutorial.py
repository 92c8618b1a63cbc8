"""The tutorial's first half, as it is written. A two-layer model lies in a private hub cache under the model's name."""

import re
import shutil

import pytest

from support.runs import last_step
from support.tutorial import BLOCK, MODEL, SECTIONS, Reader, shown

HEADINGS = list(SECTIONS)
ON_A_LAPTOP = HEADINGS[HEADINGS.index("On a laptop") : HEADINGS.index("On a cluster")]
IN_THE_CLUSTER_TESTS = ["Install the chart", "Make a place for files", "Send the job", "Watch it", "Fetch the model"]
NEED_THE_INTERNET = ["Install", "Install KubeRay and build the images"]


def test_every_section_with_commands_is_accounted_for():
    with_commands = {heading for heading, text in SECTIONS.items() for block in BLOCK.findall(text) if block[0] == "sh"}
    assert with_commands - set(ON_A_LAPTOP) == {*IN_THE_CLUSTER_TESTS, *NEED_THE_INTERNET}


@pytest.mark.slow
def test_the_tutorial_trains_on_a_laptop(tiny_model, tmp_path):
    cached = tmp_path / "hub" / f"models--{MODEL.replace('/', '--')}"
    commit = "0" * 40
    shutil.copytree(tiny_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    reader = Reader(tmp_path, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"})

    printed = {heading: reader.follow(heading) for heading in ON_A_LAPTOP}

    assert set(shown("Check it")) <= set(printed["Check it"].splitlines())
    assert last_step(reader.folder / "runs/cities") == 15
    assert "Evaluation of step 15 on heldout" in printed["Train"]
    assert len(re.findall(r"^\d\.\d\d  [A-Z]", printed["Read the episodes"], re.MULTILINE)) == 8
    assert (reader.folder / "runs/cities/episodes/step-10.jsonl").exists()
    report = (reader.folder / "report.html").read_text()
    assert "Step 15/15" in next((reader.folder / "runs/cities/logs").iterdir()).read_text()
    assert (reader.folder / "runs/cities/report.html").exists()
    assert all(question in report for question in re.findall(r"\| ([^|]+\?) \|", SECTIONS["Read the report"]))
    assert all(line.partition("->")[0] in printed["Use the model"] for line in shown("Use the model"))
