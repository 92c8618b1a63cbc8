"""The roofline's counts, on cases that can be counted by hand, and the benchmarks that a GPU's owner relies on."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.tiny import spec_fields

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
FLOPS = 700e12
BANDWIDTH = 2.7e12


@pytest.fixture
def counting(monkeypatch):
    """The counter of a fake accelerator, as rank 0 of two nodes."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    from fake_accelerator import fake_accelerator

    with fake_accelerator(ranks=16) as counting:
        yield counting


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def script(name, *arguments):
    return subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("work", "flops", "size"),
    [
        (lambda: blank(4096, 2048) @ blank(1024, 2048).T, 2 * 4096 * 2048 * 1024, 0),
        (lambda: blank(1, 2048) @ blank(2048, 1024), 0, 2 * (2048 + 2048 * 1024 + 1024)),  # bound by its bytes
        (lambda: blank(100, 64) * blank(64).expand(100, 64), 0, 2 * (6400 + 64 + 6400)),
        (lambda: blank(100).float().add_(1), 0, 100 * (2 + 4) + 100 * (4 + 4)),
        (lambda: blank(100).copy_(blank(100)), 0, 400),
        (lambda: blank(1000, 64)[torch.empty(10, dtype=torch.int64, device="meta")], 0, 80 + 2 * 2 * 640),
        (lambda: blank(100, 64).T[3:].unsqueeze(0), 0, 0),
    ],
)
def test_an_operation_costs_its_flops_or_its_bytes(counting, work, flops, size):
    work()
    assert counting.take().seconds.total() == pytest.approx(flops / FLOPS + size / BANDWIDTH, rel=1e-9, abs=0)


def test_attention_costs_the_pairs_that_attend(counting):
    from rljob.models.attention import tree_attention
    from rljob.models.segments import Segments

    segments = Segments([3000, 5000, 4000], [None, 0, 0], torch.device("meta"), None)
    states = [blank(1, heads, 12000, 128).requires_grad_() for heads in (8, 2, 2)]
    output, _ = tree_attention(torch.nn.Identity(), *states, None, segments=segments)
    output.sum().backward()
    pairs = sum(range(1, 3001)) + sum(range(3001, 8001)) + sum(range(3001, 7001))
    products = sum(value for (source, _), value in counting.take().seconds.items() if source == "products")
    assert products == pytest.approx((2 + 5) * 2 * pairs * 8 * 128 / FLOPS)


def test_copies_and_waits_are_counted(counting):
    values = torch.arange(1000, dtype=torch.int32).to("meta", non_blocking=True)
    assert values.sum().item() == 499500
    blank(10**6).cpu()
    counts = counting.take()
    assert counts.host_bytes == {("other", "to the device"): 4000, ("other", "to the host"): 2 * 10**6}
    assert counts.waits.total() == 2


def test_collectives_are_counted_within_and_between_nodes(counting):
    def sent():
        counts = counting.take()
        return counts.within_node.total(), counts.between_nodes.total()

    dist.all_reduce(blank(800), group=dist.new_group(range(8)))
    assert sent() == (2 * 1400, 0)
    dist.all_reduce(blank(800), group=dist.new_group([0, 8]))  # as do the node's seven other ranks
    assert sent() == (0, 8 * 1600)
    dist.all_gather_single(blank(1600), blank(100))  # one of the node's eight links leads out
    assert sent() == (3000 * 7 / 8, 3000)
    dist.send(blank(100), 8)
    dist.recv(blank(100), 8)
    assert sent() == (0, 8 * 200)


@pytest.mark.slow
def test_a_compiled_graph_costs_its_fused_kernels_at_each_size(counting):
    compiled = torch.compile(
        lambda left, right: torch.nn.functional.silu(left.float()).bfloat16() * right, dynamic=True
    )
    for rows in (1000, 3000):
        compiled(blank(rows, 512), blank(rows, 512))
        assert counting.take().seconds.total() == pytest.approx(3 * rows * 512 * 2 / BANDWIDTH, rel=1e-9, abs=0)


@pytest.mark.nightly
def test_the_roofline_meets_its_targets():
    result = script("roofline.py", "--cases", "1.5b")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Met: needed products" in result.stdout


@pytest.fixture
def gpu(monkeypatch):
    """The script behind `make gpu`."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu

    return gpu


def test_without_a_gpu_it_says_so(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit, match="torch finds no GPU"):
        gpu.main()


def test_a_part_whose_package_is_missing_is_not_run(gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "vllm", None)
    (part,) = gpu.parts_of("trl", gpu.REHEARSAL, "unused", tmp_path, None)
    assert gpu.row_of(part, is_judged=True)[2:] == ("not run", "needs vllm")


def test_each_fast_path_is_turned_off_by_a_field(gpu):
    from shapes import spec_of

    default = spec_of(spec_fields(), [])
    assert all(spec_of(spec_fields(), [setting]) != default for setting in gpu.FAST_PATHS.values())
