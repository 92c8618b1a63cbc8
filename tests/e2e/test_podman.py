"""Containers on one machine, with a real Podman. It runs in the private cluster's namespaces and child cgroups."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

from rljob.containers.episode import Containers
from rljob.containers.handle import ContainerFailed
from rljob.containers.local import ENGINE_ENV
from rljob_api.container import AgentContainer
from support.containers import HOLD_ONE, check_commands, write_task
from support.kube import rljob, until

pytestmark = pytest.mark.e2e

IMAGE = "localhost/image"
SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]  # we may not raise them
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
"""


def podman(*arguments):
    return subprocess.check_output(["podman", *map(str, arguments)], text=True)


@pytest.fixture
def image(private, program, tmp_path, monkeypatch):
    """An image of busybox."""
    if not private:
        pytest.skip("it runs only inside the private cluster")
    (tmp_path / "containers.conf").write_text(SETTINGS)
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))
    monkeypatch.setenv(ENGINE_ENV, program("podman"))
    script = "mkdir -p root/bin && mkdir -m 1777 root/tmp && cp /bin/busybox root/bin"
    script += " && chroot root /bin/busybox --install -s /bin && tar -C root -cf image.tar ."
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    podman("import", "--quiet", tmp_path / "image.tar", IMAGE)


async def test_podman_runs_commands_and_tasks_and_keeps_no_container(image, tmp_path):
    spec = AgentContainer(image=IMAGE, user=1000, workdir="/tmp/work", env={"GREETING": "hi"})
    async with contextlib.aclosing(Containers(spec, "agent.container")) as containers:
        await check_commands(containers, tmp_path)
        async with containers.open({}) as container:
            await container.exec_async("kill -9 -1")
            assert (await container.exec_async("id -u; ls /sys/class/net")).stdout.split() == ["1000", "lo"]
    async with contextlib.aclosing(Containers(AgentContainer(image="localhost/Wrong"), "")) as containers:
        with pytest.raises(ContainerFailed, match=r"localhost/Wrong did not start: .*must be lowercase"):
            await containers.open({}).__aenter__()

    dockerfile = f"FROM {IMAGE}\nCOPY built.txt /built"
    test = "#!/bin/sh\ncat /built /tmp/answer; echo $((1 - $?)) >/logs/verifier/reward.txt"
    write_task(
        tmp_path / "task",
        "[metadata]",
        environment__Dockerfile=dockerfile,
        environment__built_txt="",
        tests__test_sh=test,
    )
    job = rljob(
        data={"train": [{"path": "task"}]}, agent={"container": {"network": False}}, rewards=[{"type": "harbor"}]
    )
    (tmp_path / "job.json").write_text(json.dumps(job))
    printed = subprocess.check_output([sys.executable, "-m", "rljob", "verify", tmp_path / "job.json"])
    assert json.loads(printed) == {"task": "task", "empty": 0, "solution": 1, "sound": True}
    assert not podman("ps", "--all", "--quiet")

    with subprocess.Popen([sys.executable, "-c", HOLD_ONE, IMAGE], stdout=subprocess.PIPE) as producer:
        assert producer.stdout.readline()
        assert podman("ps", "--quiet")
        producer.kill()
    await asyncio.to_thread(until, lambda: not podman("ps", "--all", "--quiet"))
