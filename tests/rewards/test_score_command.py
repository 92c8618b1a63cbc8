import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rljob.driver.metrics import episode_lines
from support.tiny import spec_fields

REWARD = """
print("importing")
def turns(completion, messages, stop_reason):
    print("scoring")
    return len(messages) / len(completion)
"""


@pytest.fixture
def score(tmp_path):
    rows = [{"q": "?", "gold": {"text": "1"}}]
    spec = spec_fields(
        data={"train": [{"name": "a", "rows": rows}, {"name": "b", "rows": rows}], "promptField": "q"},
        rewards=[{"type": "exact", "sources": ["a"]}, {"type": "python", "function": "mine:turns"}],
    )
    spec["data"]["answerField"] = "gold.text"
    (tmp_path / "job.yaml").write_text(json.dumps({"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": spec}))
    (tmp_path / "mine.py").write_text(REWARD)

    def run(*lines):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        command = [sys.executable, "-m", "rljob", "score", "job.yaml", "rows.jsonl"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "mine.py", "rows.jsonl"]
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run


def test_rows_and_logged_episodes_are_scored_in_order(score):
    gold = {"gold": {"text": "1"}}
    logged = {"messages": [{"role": "assistant", "content": "1"}] * 4, "reward_parts": {"environment": 0.5, "turns": 9}}
    status, lines, _ = score(
        gold | {"completion": "1", "q": "?"},
        gold | {"completion": "22"},
        gold | logged | {"completion": "1", "rljob": {"step": 1, "source": "b"}},
    )
    assert status == 0
    assert lines == [
        {"reward": 3, "reward_parts": {"exact": 1, "turns": 2}, "reward_notes": {"exact": {"read": "1"}}},
        {"reward": 0.5, "reward_parts": {"exact": 0, "turns": 0.5}, "reward_notes": {"exact": {"read": "22"}}},
        {"reward": 4.5, "reward_parts": {"turns": 4, "environment": 0.5}},
    ]


def test_another_familys_reasoning_tags_are_read_as_in_a_run(score):
    texts = ("[THINK]2[/THINK]1", "<|channel|>analysis<|message|>1")
    _, lines, _ = score(*({"completion": text, "gold": {"text": "1"}} for text in texts))
    assert [line["reward_notes"]["exact"]["read"] for line in lines] == ["1", None]


def test_a_rows_own_columns_survive_the_log(score, tmp_path):
    manifest = tmp_path / "job.yaml"
    manifest.write_text(manifest.read_text().replace("gold.text", "completion"))
    prompt = SimpleNamespace(fields={"q": "?", "completion": "right"}, source="a", row=0)
    rest = {"messages": [], "reward": 0, "reward_parts": {}, "reward_notes": {}, "stop_reason": "end", "branches": []}
    episodes = [SimpleNamespace(completion=text, **rest) for text in ("right", "wrong")]
    logged = episode_lines(1, [(SimpleNamespace(prompt=prompt, episodes=episodes), "trained")])
    _, lines, _ = score(*map(json.loads, logged))
    assert [line["reward_parts"]["exact"] for line in lines] == [1, 0]
    assert "rljob.columns.completion" in score({"completion": "wrong"})[2]


def test_a_failing_reward_is_not_zero_and_keeps_its_line(score):
    status, lines, errors = score(*({"completion": text, "gold": {"text": "1"}} for text in ("", "1")))
    assert (status, [line["reward"] for line in lines]) == (2, [None, 2])
    assert "rows.jsonl, line 1: reward 'turns' failed: ZeroDivisionError" in errors


def test_a_row_without_a_completion_is_named(score):
    status, lines, errors = score({"completion": "1", "gold": {"text": "1"}}, {"text": "1"})
    assert (status, lines) == (2, [])
    assert "line 2: there is no text in `completion`" in errors
