"""The simulation of goodput, against what can be worked out by hand."""

import math
from pathlib import Path

import pytest

from rljob.driver.checkpoint_interval import interval_seconds


@pytest.fixture
def goodput(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import goodput

    return goodput


@pytest.mark.parametrize(("pause", "interval"), [(0.1, 120), (3, 300), (30, 900)])
def test_it_agrees_with_the_closed_form(goodput, pause, interval):
    world = goodput.World(step=10, pause=pause, write=40)
    shares = goodput.simulate(world, interval_seconds, restart=50, failures=400, seed=0)
    # A failure comes at an exponential time. Save k is kept if that is after the downtime, k periods and the writing.
    period = interval + world.step / 2
    delay = 50 + world.notice + world.load + world.refill + world.write + pause
    saves = math.exp(-delay / 10800) / math.expm1(period / 10800)
    assert 1 - shares["kept"] == pytest.approx(1 - saves * (period - pause) / 10800, rel=0.1)
    assert sum(shares.values()) == pytest.approx(1)
