"""What every kind of container must do, and a stand-in for Docker that needs no engine and no image."""

import asyncio
import json
import os
import random
import subprocess

import pytest

from rljob.containers.handle import ContainerFailed
from rljob.containers.local import ENGINE_ENV

# Each container is a set of namespaces with this machine's /usr, and a root of its own in memory.
STAND_IN = r"""#!/bin/bash
here=$(dirname "$0")
echo "${*//$'\n'/}" >>"$here/calls"
case $1 in
  build) sha256sum "$3/Dockerfile" | cut -c-64 ;;
  run)
    [[ ${*: -3:1} != missing ]] || { echo "no such image" >&2; exit 125; }
    exec bwrap --unshare-all --as-pid-1 --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib \
      --symlink usr/lib64 /lib64 --dev /dev --proc /proc --dir /tmp --dir /tests --dir /solution --dir /logs --chdir / \
      --info-fd 3 sh -c "${*: -1}" 3>"$here/${2#--name=}" ;;
  exec)
    exec env -i PATH=/usr/bin nsenter --all --preserve-credentials --root --wd \
      --target "$(grep -Po 'child-pid": \K\d+' "$here/$3")" sh -c 'setsid "$@"; exit' - "${@:4}" \
      2> >(cat >&2) > >(cat) ;;
esac
"""
HOLD_ONE = """
import asyncio, sys
from rljob.containers.episode import Containers
from rljob_api.container import AgentContainer

async def hold():
    async with Containers(AgentContainer(image=sys.argv[1], user=1000, resources={}), "agent.container").open({}):
        print(flush=True)
        await asyncio.sleep(300)

asyncio.run(hold())
"""
FETCH = """python3 -c '
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    connection.sendall(b"x" * 300000 + b"!")
    print(len(connection.makefile("rb").read()))' """


@pytest.fixture
def engine(program, tmp_path, monkeypatch):
    """The folder of the stand-in. It has the file `calls`, and one for each container with its first process."""
    program("bwrap")
    folder = tmp_path / "engine"
    folder.mkdir()
    (folder / "docker").write_text(STAND_IN)
    (folder / "docker").chmod(0o755)
    monkeypatch.setenv(ENGINE_ENV, str(folder / "docker"))
    return folder


def first_processes(engine):
    """The id of the first process of each container that the stand-in has started."""
    written = (path.read_text() for path in engine.glob("rljob-episode-*"))
    return [json.loads(text)["child-pid"] for text in written if text]


def write_task(folder, config="", **files):
    """A Harbor task. Its answer is a file `/tmp/answer`. In a file's name, `__` is a slash and the last `_` a dot."""
    usual = {
        "task_toml": config or '[environment]\ndocker_image = "image"\nnetwork_mode = "no-network"',
        "instruction_md": f"Do {folder.name}.",
        "tests__test_sh": "#!/bin/sh\n[ -f /tmp/answer ]; echo $((1 - $?)) >/logs/verifier/reward.txt",
        "solution__solve_sh": "#!/bin/sh\ntouch /tmp/answer",
    }
    for name, text in (usual | files).items():
        path = folder / ".".join(name.replace("__", "/").rsplit("_", 1))
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    return folder


async def check_commands(containers, folder):
    """Commands, files and isolation. The containers have the workdir /tmp/work, and GREETING=hi."""
    async with containers.open({}) as first, containers.open({}) as second:
        odd = "a 'b' \"c\" $d `e` \\n\n\n*é\t"
        done = await first.exec_async('printf %s "$ODD"\npwd >&2; cat; exit 3', stdin="!", env={"ODD": odd})
        assert (done.exit_code, done.stdout, done.stderr, done.stopped) == (3, f"{odd}!", "/tmp/work\n", None)

        content = random.Random(0).randbytes(2**21)
        (folder / "up/deep").mkdir(parents=True)
        (folder / "up/deep/-a b").write_bytes(content)
        await asyncio.to_thread(first.upload, folder / "up", "/tmp/work/in")
        assert await asyncio.to_thread(first.download, "in/deep/-a b") == content
        with pytest.raises(OSError, match="No such file"):
            await asyncio.to_thread(second.download, "in/deep/-a b")

        # A background process outlives its command and holds up none. One that is out of time goes with its children.
        await first.exec_async("(while echo; do echo >>kept; sleep 0.05; done) &")
        late = await first.exec_async("(while :; do echo >>ended; sleep 0.05; done) & sleep 99", timeout_seconds=0.5)
        assert (late.exit_code, late.stopped) == (124, "it timed out after 0.5 s")
        grown = await first.exec_async("rm -f kept ended; until [ -f kept ]; do sleep 0.1; done; sleep 0.2; ls [ke]*")
        assert grown.stdout == "kept\n"
        await first.stop_commands()
        assert (await first.exec_async("rm kept; sleep 0.2; ls")).stdout == "in\n"
        assert (await second.exec_async("kill -9 0")).exit_code == 137

        command = [second.env["RLJOB_EXEC"], "-i", "echo $GREETING; cat; exit 4"]
        options = {"input": b"in", "env": os.environ | second.env, "capture_output": True}
        outside = await asyncio.to_thread(subprocess.run, command, **options)
        assert (outside.returncode, outside.stdout) == (4, b"hi\nin")
    with pytest.raises(ContainerFailed, match="its episode has ended"):
        first.exec("true")


async def check_tunnel(containers):
    async def double(reader, writer):
        writer.write(2 * await reader.readuntil(b"!"))
        await writer.drain()
        writer.close()

    async with (
        await asyncio.start_server(double, "127.0.0.1", 0, limit=2**20) as server,
        containers.open({}) as container,
    ):
        port = server.sockets[0].getsockname()[1]
        assert "refused" in (await container.exec_async(f"{FETCH} {port}")).stderr
        fetched = await container.exec_async(f"{FETCH} {port} & {FETCH} {port}; wait", forward_port=port)
        assert fetched.stdout.replace("\n", "") == 2 * "600002", fetched.stderr
