"""The log and the report that a driver leaves in its run folder."""

import asyncio
import io
import sys
import threading
from contextlib import redirect_stderr

import pytest
from rich.console import Console
from rich.live import Live

from rljob.cli import records
from rljob.cli.errors import handling_errors
from rljob.cli.records import copying_live_output, keep_log_if_own, keeping_log_and_report, transcribing
from rljob.driver.loop import train
from rljob.driver.run_folder import RunFolder
from rljob.driver.status import Monitor
from rljob.errors import UserError
from rljob.storage import Folder
from support.kube import until
from support.simulated_runs import job
from support.simulated_workers import Cluster


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(records, "APPEND_SECONDS", 0.01)
    monkeypatch.setattr(records, "UPLOAD_SECONDS", 0.01)


def stored_log(location):
    folder = Folder(str(location)) / "logs"
    return b"".join(map(folder.read, folder.names())).decode()


def trained(run):
    asyncio.run(train(job(steps=2), run, Cluster(), Monitor("team", "job"), asyncio.Event(), 0))


def test_the_log_is_written_as_it_goes_and_without_secrets(store, monkeypatch):
    monkeypatch.setattr(records, "PART_BYTES", 30)
    monkeypatch.setenv("JUDGE_API_KEY", "hunter2hunter2")
    with transcribing():
        print("before the folder: https://me:password@host/x", file=sys.stderr)
        with keeping_log_and_report(RunFolder(store)):
            until(lambda: stored_log(store))
            print("\x1b[36mkey\x1b[0m hunter2", end="")
            print("10%\r50%\r100%", file=sys.stderr)
            until(lambda: "100%" in stored_log(store))
            print("hunter2 \ud800")
        print("the end", end="")
    assert stored_log(store) == "before the folder: https://***@host/x\n100%\nkey *** \\ud800\nthe end\n"
    assert len((Folder(store) / "logs").names()) == (1 if Folder(store).is_local else 2)


@pytest.mark.parametrize("name", ["JUDGE_API_KEY", "AZURE_STORAGE_CONNECTION_STRING"])
def test_a_secret_that_ends_in_a_newline_is_hidden(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, f"AccountName=a;AccountKey={name}\n")  # as `echo | base64` makes it
    with transcribing(), keeping_log_and_report(RunFolder(str(tmp_path))):
        print(f"AccountName=a;AccountKey={name} is refused")
    assert stored_log(tmp_path) == "*** is refused\n"


def test_a_terminals_live_line_stays_out_of_the_log(tmp_path):
    terminal = io.StringIO()
    with redirect_stderr(terminal), transcribing(), keeping_log_and_report(RunFolder(str(tmp_path))):
        live = Live(
            "spinner\nbottleneck",
            console=Console(file=records.uncopied(sys.stderr), force_terminal=True),
            auto_refresh=False,
        )
        with live, copying_live_output():
            print("Step 1", file=sys.stderr)
            live.refresh()
        print("Saved", file=sys.stderr)
    assert "spinner" in terminal.getvalue()
    assert stored_log(tmp_path) == "Step 1\nSaved\n"


def test_the_log_catches_up_after_an_outage(tmp_path):
    (tmp_path / "logs").touch()
    with transcribing(), keeping_log_and_report(RunFolder(str(tmp_path))):
        print("during")
        until(lambda: records.transcript._unsaved)
        (tmp_path / "logs").unlink()
        print("after")
    assert stored_log(tmp_path) == "during\nafter\n"


def test_a_failed_run_leaves_its_error_and_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.Logger.manager.loggerDict", {})
    run = RunFolder(str(tmp_path))
    with pytest.raises(SystemExit), transcribing(), handling_errors(), keeping_log_and_report(run):
        trained(run)
        raise UserError("the reward broke")
    assert stored_log(tmp_path).endswith("Error: the reward broke\n")
    assert "Does it learn?" in (tmp_path / "report.html").read_text()


def test_a_report_that_hangs_does_not_hold_the_run(tmp_path, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(records, "REPORT_SECONDS", 0.01)
    monkeypatch.setattr("rljob.report.page.page_of", lambda _: answered.wait(20) and b"")
    run = RunFolder(str(tmp_path))
    with transcribing(), keeping_log_and_report(run):
        run.attempt = 1
    assert not (tmp_path / "report.html").exists()
    answered.set()
    until((tmp_path / "report.html").exists)


@pytest.mark.parametrize(("owner", "newcomer"), [("a/job", "a/job"), ("a/job", "a/other"), (None, None)])
def test_a_failed_preflight_writes_only_to_its_own_jobs_folder(tmp_path, owner, newcomer):
    trained(RunFolder(str(tmp_path / "run"), owner))
    for name in ("run", "new"):
        with transcribing():
            keep_log_if_own(RunFolder(str(tmp_path / name), newcomer))
            print("refused")
    assert stored_log(tmp_path / "run") == ("refused\n" if newcomer == "a/job" else "")
    assert not (tmp_path / "new").exists()


def test_a_report_of_someone_elses_is_not_replaced(tmp_path):
    (tmp_path / "report.html").touch()
    with pytest.raises(UserError, match=r"holds report\.html but no run\.json"):
        RunFolder(str(tmp_path)).check_writable()
