import asyncio
import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import uuid

import psutil
import pytest
import uvloop

from rljob.errors import UserError
from rljob.sandbox import Program, Sandbox, SandboxFailed
from rljob.sandbox.run import SIDECAR_ENV


@pytest.fixture(scope="module")
def sidecar():
    name = uuid.uuid4().hex
    server = subprocess.Popen([sys.executable, "-m", "rljob.sandbox.server", name, str(2**31)])
    yield name, psutil.Process(server.pid)
    server.terminate()
    assert server.wait() == 0


@pytest.fixture(params=["bubblewrap", "sidecar"])
def sandbox(request, program, monkeypatch):
    if request.param == "sidecar":
        monkeypatch.setenv(SIDECAR_ENV, request.getfixturevalue("sidecar")[0])
    else:
        program("bwrap")
    return Sandbox("auto")


def programs_running():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # or a zombie, which another test may have left
            if "-SPBu" in child.cmdline():
                found.append(child)
    return found


async def test_ordinary_programs_work(sandbox):
    source = """
import asyncio, threading, numpy
thread = threading.Thread(target=lambda: open("note", "w").write(input()))
thread.start()
thread.join()
asyncio.run(asyncio.sleep(0))
print(open("note").read())
int(numpy.arange(4).sum())
"""
    result = await sandbox.run(Program(source, stdin="é\n", show_last=True, seconds=20))
    assert (result.output, result.error) == ("é\n6\n", None)
    assert (await sandbox.run(Program("open('note')"))).error.startswith("line 1: FileNotFoundError")


def test_programs_run_under_the_event_loop_of_rays_actors(sandbox):
    async def run_some():
        sources = ["print(input())", "while True: pass", "while True: print('x' * 10000)"]
        return await asyncio.gather(*(sandbox.run(Program(source, stdin="1", seconds=0.3)) for source in sources))

    fine, slow, loud = uvloop.run(run_some())
    assert (fine.output, fine.error) == ("1\n", None)
    assert "ran for more" in slow.error
    assert "too much output" in loud.error


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("while True: pass", "ran for more than 0.1 seconds"),
        ("import time; time.sleep(100)", "ran for more than 0.1 seconds"),
        ("x = bytearray(8 * 2**30)", "MemoryError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1)); bytearray(2**31)", "MemoryError"),
        ("import os\nfor _ in range(5): os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.Popen([sys.executable])", "PermissionError"),
        (
            "import threading, time\nwhile True: threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
            "thread",
        ),
        ("while True: print('x' * 10000)", "too much output"),
        ("import sys\nwhile True: sys.stderr.write('x' * 10000)", "too much output"),
        ("open('big', 'wb').truncate(2**30)", "File too large"),
    ],
)
async def test_runaways_end_cleanly(sandbox, source, error):
    result = await sandbox.run(Program(source, seconds=0.1 if "seconds" in error else 20))
    assert error in result.error
    assert len(result.output) <= Program.output_bytes
    assert not programs_running()


@pytest.mark.parametrize("pause", [0, 0.01])  # with none, it is cancelled while it starts
async def test_a_cancelled_program_is_stopped(sandbox, pause):
    running = asyncio.create_task(sandbox.run(Program("import time; time.sleep(100)", seconds=100)))
    while not programs_running():
        await asyncio.sleep(pause)
    running.cancel()
    async with asyncio.timeout(10):
        await asyncio.wait([running])
        while programs_running():
            await asyncio.sleep(0.01)


async def test_a_program_cannot_reach_a_server_or_read_our_environment(sandbox, monkeypatch):
    monkeypatch.setenv("PLANTED_SECRET", "hunter2")
    assert "hunter2" not in (await sandbox.run(Program("import os; print(os.environ)"))).output
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = await sandbox.run(Program(f"import socket; socket.create_connection({server.getsockname()})"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "PermissionError" in result.error


async def test_a_program_cannot_signal_the_sidecar(sidecar, monkeypatch):
    monkeypatch.setenv(SIDECAR_ENV, sidecar[0])
    assert "PermissionError" in (await Sandbox("auto").run(Program("import os; os.kill(os.getppid(), 0)"))).error


@pytest.mark.parametrize("mode", ["bubblewrap", "sidecar", "none"])
async def test_checks_run_out_of_the_programs_reach(mode, request, program, monkeypatch):
    if mode == "sidecar":
        monkeypatch.setenv(SIDECAR_ENV, request.getfixturevalue("sidecar")[0])
    elif mode == "bubblewrap":
        program("bwrap")
    sandbox = Sandbox("none" if mode == "none" else "auto")

    async def error_of(attempt):
        source = f"import fcntl, os\ndef f(n):\n    {attempt}\n    return n"
        return (await sandbox.run(Program(source, checks="assert f(1) == 1", seconds=0.5))).error

    assert await error_of("pass") is None
    assert "AssertionError" in await error_of("n = 2")
    assert "ended before the test did" in await error_of("os._exit(0)")
    assert "ran for more" in await error_of("while True: pass")
    if os.getuid() or ctypes.CDLL(None).syscall(444, None, 0, 1) > 0:  # only Landlock holds root back
        for file in ("mem", "fd/2"):
            error = await error_of(f"open(f'/proc/{{os.getppid()}}/{file}', 'rb')")
            assert error.startswith(("PermissionError", "FileNotFoundError"))
    if mode == "none":
        assert await error_of("os.kill(os.getppid(), 2)")
    else:
        assert "PermissionError" in await error_of("os.kill(os.getppid(), 0)")
        assert "PermissionError" in await error_of("fcntl.fcntl(0, fcntl.F_SETOWN, os.getppid())")
    assert not programs_running()


async def test_a_sidecar_that_is_its_containers_first_process_keeps_no_zombies(monkeypatch):
    adopts_orphans = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])"
    monkeypatch.setenv(SIDECAR_ENV, name := uuid.uuid4().hex)
    command = [sys.executable, "-c", adopts_orphans, sys.executable, "-m", "rljob.sandbox.server", name, str(2**31)]
    with subprocess.Popen(command) as server:
        result = await Sandbox("auto").run(Program("import time; time.sleep(100)", checks="f()", seconds=0.1))
        children = psutil.Process(server.pid).children()
        server.terminate()
    assert "ran for more" in result.error
    assert not children


async def test_a_sidecars_program_writes_only_in_its_own_folder(sidecar, monkeypatch, tmp_path):
    if ctypes.CDLL(None).syscall(444, None, 0, 1) < 0:
        pytest.skip("this kernel has no Landlock")
    monkeypatch.setenv(SIDECAR_ENV, sidecar[0])
    assert "PermissionError" in (await Sandbox("auto").run(Program(f"open('{tmp_path}/left', 'w')"))).error


async def test_a_sidecars_program_cannot_read_a_mounted_token(program, monkeypatch, tmp_path):
    """The sidecar gets a /run of its own, with a made-up token where EKS's webhook would put one."""
    if ctypes.CDLL(None).syscall(444, None, 0, 1) < 0:
        pytest.skip("this kernel has no Landlock")
    token = tmp_path / "run/secrets/eks.amazonaws.com/serviceaccount/token"
    token.parent.mkdir(parents=True)
    token.write_text("made up")
    (tmp_path / "run/plain").write_text("plain")
    (tmp_path / "run/link").symlink_to("secrets")
    monkeypatch.setenv(SIDECAR_ENV, name := uuid.uuid4().hex)
    wrapper = [program("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--bind", tmp_path / "run", "/run"]
    with subprocess.Popen([*wrapper, sys.executable, "-m", "rljob.sandbox.server", name, str(2**31)]) as server:
        try:
            for folder in ("/var/run/secrets", "/run/secrets", "/run/link", "/proc/self/root/run/secrets"):
                reading = f"open('{folder}/eks.amazonaws.com/serviceaccount/token').read()"
                for attempt in (Program(reading, show_last=True), Program("", checks=reading)):
                    assert "PermissionError" in (await Sandbox("auto").run(attempt)).error
            source = (
                "import yaml; open('own', 'w').write('own'); print(*(open(path).read() for path in input().split()))"
            )
            result = await Sandbox("auto").run(Program(source, stdin="own /run/plain /dev/null"))
        finally:
            server.terminate()
    assert (result.output.split(), result.error) == (["own", "plain"], None)


async def test_bubblewrap_hides_files(program, tmp_path):
    """A sidecar has no such files to hide: its container does not mount them."""
    program("bwrap")
    secret = tmp_path / "token"
    secret.write_text("hunter2")
    for source in (f"open('{secret}')", f"open('{__file__}')", f"open('/proc/{os.getpid()}/environ')"):
        assert "FileNotFoundError" in (await Sandbox("auto").run(Program(source))).error
    await Sandbox("auto").run(Program(f"import os; os.makedirs('{tmp_path}'); open('{tmp_path}/metrics.jsonl', 'w')"))
    assert list(tmp_path.iterdir()) == [secret]
    result = await Sandbox("auto").run(Program("import yaml; print('read'); open(yaml.__file__, 'a')"))
    assert result.output == "read\n" and result.error


async def test_without_bubblewrap_the_job_is_refused_unless_it_says_none(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="sandbox: none"):
        Sandbox("auto").check()
    with pytest.raises(SandboxFailed):
        await Sandbox("auto").run(Program("pass"))
    assert (await Sandbox("none").run(Program("print(1)"))).output == "1\n"
    assert "ran for more" in (await Sandbox("none").run(Program("while True: pass", seconds=0.1))).error
