import asyncio
import contextlib
import os
import random
import shlex
import signal
import subprocess
import sys

import pytest

from rljob.containers import leftovers
from rljob.containers.episode import Containers
from rljob.containers.handle import Command, ContainerFailed
from rljob.containers.local import ENGINE_ENV
from rljob.containers.shell import STDOUT, Shell, _Stream, first_line
from rljob_api.container import SHELL, AgentContainer
from support.containers import HOLD_ONE, check_commands, check_tunnel, first_processes
from support.scripted_engine import ends


def containers(**fields):
    spec = AgentContainer.model_validate({"image": "image"} | fields)
    return contextlib.aclosing(Containers(spec, "agent.container"))


async def test_commands_files_and_isolation(engine, tmp_path):
    async with containers(workdir="/tmp/work", env={"GREETING": "hi"}) as made:
        await check_commands(made, tmp_path)
    assert len(first_processes(engine)) == 2
    assert all(map(ends, first_processes(engine)))


async def test_a_tunnel_reaches_loopback_with_no_network(engine):
    async with containers() as made:
        await check_tunnel(made)


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_ends_at_its_mark_however_it_is_cut(seed):
    draw = random.Random(seed)
    output = b"".join(draw.choices([b"MAR", b"M", b"\n", b"x", b"\0"], k=draw.randrange(60)))
    data = output + b"MARK17\nlater MARK3\n"
    stream = _Stream(b"MARK", kept_bytes=40)
    while data:
        size = draw.randint(1, 9)
        stream.add(data[:size])
        data = data[size:]
    gap = f"\n[{len(output) - 40} bytes are left out.]\n".encode()
    assert stream.closing == b"17"
    assert stream.content() == (output if len(output) <= 40 else output[:20] + gap + output[-20:])


def test_any_text_stays_text_on_its_way_through_the_shell():
    draw = random.Random(0)
    texts = [
        "".join(draw.choices(["'", '"', "\n", "\\", "$NEWLINE", "`", " ", "é", "\r", ";"], k=12)) for _ in range(200)
    ]
    line = first_line(f"printf '%s\\0' {shlex.join(texts)}")
    assert subprocess.check_output(SHELL, input=line).decode().split("\0")[:-1] == texts


async def test_limits_on_commands_and_their_output(engine):
    async with containers() as made, made.open({}) as container:
        flood = await container.exec_async("yes")
        assert "64 MiB" in flood.stopped
        assert len(flood.stdout_bytes) < 2**20 + 100
        for command, options in [("a\0", {}), ("x" * 100_001, {}), ("true", {"env": {"A;B": ""}})]:
            with pytest.raises(ValueError):
                await container.exec_async(command, **options)


async def test_stopped_commands_are_dead_at_once(engine):
    async with containers() as made, made.open({}) as container:
        running = asyncio.create_task(container.exec_async("while :; do echo >/tmp/alive; done"))
        await container.exec_async("until [ -f /tmp/alive ]; do sleep 0.01; done")
        running.cancel()
        await container.stop_commands()
        assert (await container.exec_async("rm /tmp/alive; sleep 0.1; ls /tmp")).stdout == ""


async def test_a_lost_container_fails_its_episode_even_if_nobody_tells(engine):
    async with containers() as made:
        with pytest.raises(ContainerFailed, match=r"the container('s shell)? ended"):
            async with made.open({}) as container:
                (pid,) = first_processes(engine)
                os.kill(pid, signal.SIGKILL)
                assert await asyncio.to_thread(ends, pid)
                with contextlib.suppress(ContainerFailed):
                    await container.exec_async("true")


async def test_a_command_that_dies_with_its_container_is_a_failure_before_the_runtime_knows():
    class Dying:
        answers = iter([b"7\n", b""])

        async def shell(self, feed, receive):
            await receive(STDOUT, next(self.answers))
            return 137

        async def check(self):
            pass

    with pytest.raises(ContainerFailed, match="exit code 137"):
        await Shell(Dying(), None, {}).run(Command("pytest"))


async def test_a_tunnel_is_no_server_of_the_agents(engine):
    async with containers() as made, made.open({}) as container:
        await container.exec_async("sleep 99 & echo $! >/tmp/pid")
        running = asyncio.create_task(container.exec_async("touch /tmp/up; sleep 99", forward_port=4321))
        await container.exec_async("until [ -f /tmp/up ]; do sleep 0.05; done")
        await container.stop_commands()
        await asyncio.gather(running, return_exceptions=True)
        assert not (await container.exec_async("cat /proc/$(cat /tmp/pid)/cmdline")).stdout


async def test_nothing_is_killed_in_a_process_namespace_that_is_not_the_containers(engine, monkeypatch):
    monkeypatch.setattr(leftovers, "FIRST_PROCESS_MARK", "of another first process")
    async with containers(keepProcesses=False) as made:
        with pytest.raises(ContainerFailed, match="no process namespace of its own"):
            async with made.open({}) as container:
                await container.stop_commands()


def test_a_container_ends_with_a_producer_that_is_killed(engine):
    with subprocess.Popen([sys.executable, "-c", HOLD_ONE, "image"], stdout=subprocess.PIPE) as producer:
        assert producer.stdout.readline()
        producer.kill()
    assert ends(*first_processes(engine))


async def test_what_the_engine_is_asked_for(engine):
    resources = {"limits": {"cpu": "500m", "memory": "1Gi"}}
    for fields in ({}, {"network": True, "user": 7, "resources": resources}):
        async with containers(**fields) as made, made.open({}):
            pass
    plain, asked = (set(call.split()) for call in (engine / "calls").read_text().splitlines() if call[:3] == "run")
    assert {"--network=none", "--env=https_proxy=", "--rm", "--cpus=1", f"--memory={2**31}"} <= plain
    assert {"--user=7:7", "--cpus=0.5", f"--memory={2**30}"} <= asked
    assert "--network=none" not in asked


async def test_no_more_run_at_a_time_than_concurrency(engine):
    async def open_one():
        async with made.open({}):
            return len(first_processes(engine))

    async with containers(concurrency=1) as made:
        assert await asyncio.gather(open_one(), open_one(), open_one()) == [1, 2, 3]


async def test_a_container_that_cannot_start_says_why(engine, monkeypatch):
    async with containers(image="missing") as made:
        with pytest.raises(ContainerFailed, match="a container of missing did not start: no such image"):
            await made.open({}).__aenter__()
    monkeypatch.setenv(ENGINE_ENV, "no-such-engine")
    async with containers() as made:
        with pytest.raises(ContainerFailed, match="need Docker or Podman, but there is no no-such-engine on PATH"):
            await made.open({}).__aenter__()
