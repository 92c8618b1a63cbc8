"""Telling a rank that hangs from one that works, from inside its process, from outside, and in the driver."""

import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest

from rljob.driver.hangs import HangDetector, hang_seconds
from rljob.processes.heartbeat import Heartbeat, Pulse, beat

pytestmark = pytest.mark.timeout(60)

IDLE = Pulse(has_moved=False)
MOVING = Pulse(has_moved=True, is_busy=True, place="model.py:1")
WAITING = Pulse(has_moved=False, is_busy=True, place="torch/distributed/distributed_c10d.py:9")
SYNCING = Pulse(has_moved=False, is_busy=True, place="optimizer.py:7")
STUCK = Pulse(has_moved=False, is_busy=True, place="loss.py:3")


@pytest.mark.parametrize(
    ("pulses", "culprit"),
    [
        ([IDLE, IDLE], None),
        ([WAITING, MOVING], None),
        ([None, MOVING], None),
        ([WAITING, STUCK], 1),
        ([SYNCING, STUCK, SYNCING], 1),
        ([IDLE, WAITING], 1),
        ([WAITING, None], 1),
        ([IDLE, None], 1),
    ],
)
def test_which_rank_is_blamed(pulses, culprit):
    detector = HangDetector(range(len(pulses)), limit=10)
    found = []
    for _ in range(10):
        for rank, pulse in enumerate(pulses):
            if pulse:
                detector.heard(rank, pulse)
        detector.tick(1)
        found.append(detector.culprit())
    assert found == [None] * 9 + [culprit]


@pytest.mark.parametrize(("deadline", "seconds"), [(10, 5), (1800, 600), (3600, 600), (36_000, 6000)])
def test_a_hang_is_found_before_the_operators_deadline(deadline, seconds):
    assert hang_seconds(deadline) == seconds


def spin(done, folder):
    while not done.is_set():
        pass


def run_microbatches(done, folder):
    while not done.wait(0.005):
        beat()


def download(done, folder):
    while not done.wait(0.005):
        (folder / "file").write_bytes(bytes(2**17))


def compile_in_a_child(done, folder):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        done.wait()
        child.kill()


@pytest.mark.parametrize(
    ("work", "moves"),
    [
        (lambda done, _: done.wait(), False),
        (spin, False),
        (run_microbatches, True),
        (download, True),
        (compile_in_a_child, True),
    ],
)
def test_what_counts_as_moving(tmp_path, work, moves):
    # Other tests' servers are this process's children, and their work would count.
    own = multiprocessing.get_context("fork").Process(target=check_pulses, args=(tmp_path, work, moves))
    own.start()
    own.join()
    assert own.exitcode == 0


def check_pulses(folder, work, moves):
    """A wait or a loop has only a few places that are new."""
    heartbeat = Heartbeat()
    done = threading.Event()

    def run():
        with heartbeat.busy():
            work(done, folder)

    thread = threading.Thread(target=run)
    thread.start()
    moved = 0
    try:
        for _ in range(300 if moves else 20):
            time.sleep(0.03)
            pulse = heartbeat.pulse()
            moved += pulse.has_moved
            if moved == 10:
                break
    finally:
        done.set()
        thread.join()
    assert (moved == 10) == moves and pulse.is_busy
    assert not heartbeat.pulse().is_busy


HOLDS_THE_LOCK = """
import pickle, sys
from rljob.processes.heartbeat import Heartbeat

def add_up():
    pickle.dump(heartbeat.process, sys.stdout.buffer)
    sys.stdout.flush()
    sum(range(10**15))

heartbeat = Heartbeat()
add_up()
"""


def test_a_process_that_is_stopped_in_c_code_gives_its_stack_and_can_be_ended():
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_LOCK], stdout=subprocess.PIPE) as child:
        try:
            process = pickle.load(child.stdout)
            assert not process.is_stopped()
            child.send_signal(signal.SIGSTOP)
            while not process.is_stopped():
                time.sleep(0.01)
            assert "in add_up" in process.stack()
            process.kill()
            assert not process.is_stopped() and process.stack() == ""
        finally:
            child.kill()
