from pathlib import Path

import pytest
import torch

from rljob.core.episode import LOSS_MASK
from rljob.producer.engines import start_engine
from rljob_api.manifest import load_job
from support.scripted_engine import ScriptedEngine, producing, tool_call

EXAMPLES = Path(__file__).parents[2] / "examples"
# What a model that has learnt the first row would say, what it would hear, and what it would earn.
SOLUTIONS = {
    "calculator": (
        [tool_call("python", code="3847 * 2916"), tool_call("prime_factors", number=12), r"\boxed{11,217,852}"],
        ["11217852", "[2, 2, 3]"],
        1.1,
    ),
    "search": (["<search>Marlow Cross</search>", "<answer>The Tessel</answer>"], ["The river Tessel runs"], 1),
    "mcp": ([tool_call("count", item="bolts"), "There are 412."], ['"name": "count"', "\n412\n"], 1),
    "code": (["```python\ndef double(n):\n    return 2 * n\n```"], [], 1),
    "running-total": (["8", "13", "19"], ["What is 13 + 6?"], 1),
}


class Either:
    worker_peak_bytes = 0

    def __init__(self, engine):
        self.engine = engine

    async def generate(self, request):
        return await self.engine.generate(request)


@pytest.mark.parametrize("name", SOLUTIONS)
async def test_example_runs_on_a_real_engine_and_can_be_solved(name, tiny_model, program):
    spec = load_job(EXAMPLES / name / "job.yaml", [f"model.name={tiny_model}"]).spec
    if spec.needs_sandbox:
        program("bwrap")
    turns, heard, reward = SOLUTIONS[name]
    real, scripted = await start_engine(spec, torch.device("cpu")), ScriptedEngine(spec, turns)
    either = Either(real)
    async with producing(spec, either, EXAMPLES / name) as generate:
        assert all(
            episode.column(LOSS_MASK).any() and episode.reward < 1 for episode in (await generate(samples=2)).episodes
        )
        either.engine = scripted
        episode = (await generate()).episodes[0]
    await real.close()
    assert episode.reward == pytest.approx(reward), episode.messages
    assert all(text in scripted.chat.decode(scripted.seen[-1][0]) for text in heard)
