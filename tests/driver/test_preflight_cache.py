"""What a later attempt's preflight takes from the run folder, and what it must not."""

import json
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from rljob.driver import preflight as checks
from rljob.driver import preflight_cache
from rljob.driver.preflight_cache import FILE
from rljob.driver.run_folder import RunFolder
from rljob.models.chat import Chat
from rljob_api.driver import MANAGED_ENV
from support.simulated_runs import job, run
from support.tiny import make_spec

ROWS = [{"prompt": "word " * count, "answer": str(count)} for count in range(1, 11)]
DATA = {"train": [{"rows": ROWS}], "maxPromptTokens": 50}
ALL = {"tokens", "weights", "answers", "rewards", "containers"}


@pytest.fixture
def attempt(monkeypatch, tmp_path, tiny_model):
    """`attempt(**sections)` checks the job as an RLJob's driver, and returns its plan and the work that it did."""
    monkeypatch.setenv(MANAGED_ENV, "1")
    monkeypatch.setattr(preflight_cache, "SETTLED_SECONDS", 0)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    work = Counter()

    def count(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: work.update([label]) or function(*args, **kwargs))

    count(Chat, "count_tokens", "tokens")
    count(preflight_cache, "weights_digest", "weights")
    count(checks, "answer_check", "answers")
    count(checks, "lenient_answer_check", "answers")
    count(checks, "try_rewards", "rewards")
    count(checks, "check_containers", "containers")

    def attempt(owner="team/job", settings=None, **sections):
        work.clear()
        folder = RunFolder(str(tmp_path / "run"), owner)
        spec = make_spec(str(model), **{"data": DATA} | sections)
        plan = checks.preflight(spec.model_copy(update={"model": spec.model.model_copy(update=settings)}), None, folder)
        if not folder.record:
            folder.claim(plan.spec, plan.data.train.fingerprint, plan.data_seed, plan.provenance)
            plan.cache.save(folder.root)
        return plan, set(work)

    return attempt


def test_a_later_attempt_repeats_nothing_and_comes_to_the_same_plan(attempt):
    first, work = attempt()
    assert work == ALL and 0 < len(first.data.train) < len(ROWS)
    second, work = attempt(producers={"replicas": 3})
    assert work == set()
    assert list(second.data.train.in_file_order()) == list(first.data.train.in_file_order())
    assert (second.provenance, second.data.notices) == (first.provenance, first.data.notices)


@pytest.mark.parametrize(
    ("change", "work"),
    [
        ({"settings": {"chat_template": "{% for m in messages %}{{ m.content * 2 }}{% endfor %}"}}, {"tokens"}),
        ({"data": DATA | {"train": [{"rows": [*ROWS, {"prompt": "other " * 20, "answer": "1"}]}]}}, {"tokens"}),
        ({"data": DATA | {"eval": [{"rows": [{"prompt": "?", "answer": "1"}]}]}}, {"answers", "tokens"}),
        ({"rewards": [{"type": "math"}]}, {"answers"}),
        ({"image": "newer"}, {"tokens"}),
        ({"owner": "team/other"}, set()),
        ({"owner": None}, set()),
    ],
)
def test_a_change_repeats_the_trials_and_whatever_depends_on_it(attempt, change, work):
    attempt()
    assert attempt(**change)[1] == work | {"rewards", "containers"}


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_an_edit_of_the_model_is_seen_although_it_keeps_the_size_and_the_date(attempt, name):
    first, _ = attempt()
    file = Path(first.spec.model.name, name)
    before = file.stat()
    content = file.read_bytes()
    file.write_bytes(content[:-1] + b"x" if name == "model.safetensors" else content.replace(b"\n", b" ", 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, work = attempt()
    assert second.provenance.models != first.provenance.models and "tokens" in work


def test_weights_that_were_just_written_are_not_remembered(attempt, monkeypatch):
    monkeypatch.setattr(preflight_cache, "SETTLED_SECONDS", 3600)
    attempt()
    assert attempt()[1] == {"weights"}


@pytest.mark.parametrize("damage", ['{"cut', "[1]", "null", "values"])
def test_a_damaged_file_only_costs_the_work(attempt, tmp_path, damage):
    first, _ = attempt()
    file = tmp_path / "run" / FILE
    file.write_text(json.dumps(dict.fromkeys(json.loads(file.read_text()), (None,))) if damage == "values" else damage)
    second, work = attempt()
    assert work == {"tokens", "weights"} and second.data.train.fingerprint == first.data.train.fingerprint


async def test_it_is_saved_with_the_first_step(tmp_path):
    cache = preflight_cache.PreflightCache()
    plan = job(1)
    cache.counting(lambda conversations, tools: [7], plan.spec, None)([[]])
    await run(replace(plan, cache=cache), tmp_path)
    assert list(json.loads((tmp_path / FILE).read_text()).values()) == [[7]]
