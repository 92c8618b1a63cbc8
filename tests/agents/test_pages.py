"""Every YAML block of these pages is a part of a job, which runs with the files of the page's other blocks."""

import json
import re
from pathlib import Path

import pytest
import yaml

from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, checked_data, producing, tool_call
from support.tiny import spec_fields

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text() for name in ("data", "rewards", "agents", "programs")}
BLOCKS = {
    f"{page}-{index}": (page, block)
    for page, text in PAGES.items()
    for index, block in enumerate(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
async def test_block(name, tiny_model, tmp_path, monkeypatch, program):
    page, block = BLOCKS[name]
    for title, module, text in re.findall(r'```\w+(?: title="(.+?)"|\n# (\w+\.py))\n(.*?)```', PAGES[page], re.DOTALL):
        (tmp_path / (title or module)).write_text(text)
    fields = spec_fields(tiny_model, rollout={"maxNewTokens": 100}) | yaml.safe_load(block)
    (tmp_path / "job.yaml").write_text(
        json.dumps({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": fields})
    )
    monkeypatch.setenv("JUDGE_TOKEN", "unused")
    spec = load_job(tmp_path / "job.yaml").spec
    if spec.needs_sandbox:
        program("bwrap")
    assert len(checked_data(spec, tmp_path).train)
    if spec.rewards and spec.rewards[0].type in ("http", "model"):
        return  # there is no such service or model here
    turns = [tool_call("temperature", city="Lima"), "1"] if spec.agent.tools else ["1"]
    async with producing(spec, ScriptedEngine(spec, turns), tmp_path) as generate:
        (episode,) = (await generate()).episodes
    assert episode.reward_parts
    assert not any(message["content"].startswith("Error") for message in episode.messages)
