"""Who may work in a run folder while another driver may be alive."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import psutil
import pytest

from rljob.driver.run_folder import Holder, Lease, RunFolder
from rljob.errors import Superseded, UserError
from support.simulated_runs import contents
from support.tiny import make_spec

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr("rljob.driver.run_folder.RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr("rljob.driver.run_folder.EXPIRY_SECONDS", 5)


def lease(folder, job="second", **holder):
    return Lease(RunFolder(str(folder)), Holder(job, **holder))


def leave(folder, **holder):
    """The lease of a driver that did not remove it."""
    RunFolder(str(folder)).root.write("attempts/lease-left", json.dumps(asdict(Holder("first", **holder))).encode())


@pytest.mark.parametrize("place", ["tmp_path", "s3"])
@pytest.mark.parametrize("first", [{}, {"processes": "elsewhere"}, {"processes": "a pod", "owner": "team/one 1"}])
def test_a_live_run_keeps_its_folder(request, place, first):
    folder = request.getfixturevalue(place)
    with lease(folder, "first", **first).held(), pytest.raises(UserError, match="in use: first is running there"):
        lease(folder, owner="team/two 2" if "owner" in first else "").check_free()
    with lease(folder).held():
        pass
    assert contents(folder) == {}


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_killed_run_on_this_machine_is_not_waited_for(tmp_path, monkeypatch, is_reaped):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as driver:
        process = psutil.Process(driver.pid)
        leave(tmp_path, pid=driver.pid, born=process.create_time(), renewed=time.time())
        with pytest.raises(UserError, match=f"process {driver.pid}"):
            lease(tmp_path).check_free()
        driver.kill()
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        if is_reaped:
            driver.wait()
        monkeypatch.delattr(Lease, "_watch")
        lease(tmp_path).check_free()


def test_a_silent_run_elsewhere_is_waited_for_and_its_lease_goes_once_the_next_has_begun(tmp_path):
    began = time.time()
    leave(tmp_path, processes="elsewhere", renewed=began - 4.5)
    run = RunFolder(str(tmp_path))
    with Lease(run, Holder("second")).held():
        assert time.time() - began > 0.4
        run.claim(make_spec(), "rows", 0)
    assert list(contents(tmp_path / "attempts")) == ["1"]


def test_the_operators_next_attempt_takes_over_at_once_and_fences_the_lost_driver(tmp_path, monkeypatch):
    monkeypatch.delattr(Lease, "_watch")
    lost = RunFolder(str(tmp_path))
    with Lease(lost, Holder("first", owner="team/one 1", processes="a lost pod")).held():
        lost.claim(make_spec(), "rows", 0)
        run = RunFolder(str(tmp_path))
        with Lease(run, Holder("second", owner="team/one 1")).held():
            run.claim(make_spec(), "rows", 0)
            with pytest.raises(Superseded):
                lost.fence()


def test_of_runs_that_start_together_exactly_one_gets_the_folder(tmp_path):
    start = threading.Barrier(4)
    end = threading.Barrier(4)

    def gets_it(each):
        start.wait()
        try:
            with each.held():
                end.wait()
        except UserError:
            end.wait()
            return False
        return True

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(gets_it, [lease(tmp_path) for _ in range(4)])) == 1


def test_a_run_that_was_checked_against_an_older_folder_stops(tmp_path):
    late = lease(tmp_path)
    RunFolder(str(tmp_path)).claim(make_spec(), "rows", 0)
    with pytest.raises(Superseded, match="while this one was checked"), late.held():
        pass
