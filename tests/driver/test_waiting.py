"""The log's word on long waits."""

import asyncio
import gc
import logging
import weakref

from rljob.driver.status import waiting_for


async def test_a_long_wait_is_told_of_again_until_it_ends(monkeypatch, caplog):
    monkeypatch.setattr("rljob.driver.status.FIRST_SECONDS", 0.01)
    monkeypatch.setattr("rljob.driver.status.LONGEST_SECONDS", 0.01)
    logging.getLogger("rljob.driver.status").addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "rljob.driver.status")
    async with asyncio.timeout(30):
        with waiting_for(lambda: "rank 3"):
            while len(set(caplog.records)) < 2:
                await asyncio.sleep(0.01)
    told = list(caplog.messages)
    await asyncio.sleep(0.05)
    logging.getLogger("rljob.driver.status").removeHandler(caplog.handler)
    assert caplog.messages == told and all(line.endswith("for rank 3.") for line in told)


async def test_a_wait_that_has_ended_keeps_nothing_alive():
    """What it describes refers to the ranks' results, whose handles keep whole weight versions in the object store."""

    def describe():
        return "the weights"

    alive = weakref.ref(describe)
    gc.disable()  # the driver collects cycles only once in many steps
    try:
        with waiting_for(describe):
            pass
        del describe
        assert alive() is None
    finally:
        gc.enable()
