"""What is compiled is compiled once, falls back with a notice, and is loaded only from a cache that the job signed."""

import pytest
import torch

from rljob.consumer import compile_cache
from rljob.consumer.compiler import Compiler
from support.compiling import (
    Recording,
    compile_with_a_fault,
    detach_the_activation,
    drop_the_activation,
    fail,
    graphs_over_lengths,
)
from support.ranks import layout, make_groups, merged, notices, run, train, with_model
from support.tiny import make_spec


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora", "backend"), [("qwen3", None, "inductor"), ("mixtral", {"rank": 2}, "eager")], ids=str
)
def test_no_length_tree_or_kind_of_pass_is_compiled_again(model, family, lora, backend):
    spec = with_model(make_spec(model(family)), lora=lora)
    (((at_start, at_end, told),),) = run(spec, (graphs_over_lengths, range(50), backend))
    assert at_end == at_start > 0 and told == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (fail, "the compiler fails (RuntimeError: no C++ compiler)"),
        (drop_the_activation, "its outputs with it differ"),
        (detach_the_activation, "its gradients with it differ"),
    ],
)
def test_all_ranks_fall_back_from_one_ranks_fault_and_say_so(model, fault, reason):
    spec = make_spec(model("llama"), consumers=layout(2))
    ranks, stats = run(spec, (compile_with_a_fault, fault), (train, make_groups()))
    assert ranks[0] == ranks[1]
    is_compiled, (notice,) = ranks[0]
    assert not is_compiled and "without torch.compile" in notice and reason in notice
    assert merged(stats) == merged(run(spec, (train, make_groups()))[0])


def test_a_failure_after_the_check_is_logged_once_and_the_function_runs(caplog):
    compiler = Compiler(Recording(fail))
    compiler.is_checked = True
    double = compiler.compile(lambda values: values * 2)
    assert [double(torch.ones(shape)).sum() for shape in ([3], [2, 2])] == [6, 8]
    told = [record.message for record in caplog.records if record.name.startswith("rljob")]
    assert told == ["A part of the model runs uncompiled, which is slower: RuntimeError: no C++ compiler"]


def test_plain_rows_are_not_compiled_and_say_so(model):
    ((told,),) = run(make_spec(model("hyperclovax"), training={"compile": True}), (notices,))
    assert len(told) == 2 and "plain rows are never compiled" in told[1]


@pytest.mark.parametrize(
    ("token", "added", "is_loaded"),
    [("ours", b"", True), ("ours", b"!", False), ("other", b"", False), ("", b"", False)],
)
def test_only_a_cache_that_this_job_signed_is_unpickled(monkeypatch, tmp_path, token, added, is_loaded):
    loaded = []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"artifacts", None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "ours")
    compile_cache.write_compile_cache(str(tmp_path), "stage-0", compile_cache.signed_compile_cache() + added)
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    compile_cache.load_compile_cache(str(tmp_path))
    assert loaded == [b"artifacts"] * is_loaded
