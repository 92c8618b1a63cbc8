import contextlib
import json
import shutil
import tarfile
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path

import fsspec
import pytest
import yaml

from rljob.cli.verify import verify_tasks
from rljob.containers.harbor import archive_of
from rljob.containers.settings import settings_for
from rljob.data.dataset import load_data
from rljob.driver.container_checks import check_containers
from rljob.errors import UserError
from rljob_api.container import SERVICE_ENV, AgentContainer
from support.containers import write_task
from support.kube import rljob
from support.tiny import make_spec

EXAMPLE = Path(__file__).parents[2] / "examples/coding/job.yaml"
OFFLINE = '[environment]\ndocker_image = "image"\nnetwork_mode = "no-network"\n'


def job(path, **container):
    sections = {"data": {"train": [{"path": str(path)}]}, "rewards": [{"type": "harbor"}]}
    return sections | {"agent": {"container": container}}


def loaded(path, **container):
    spec = make_spec("unused", **job(path, **container))
    return spec, load_data(spec, lambda conversations, *_: [1] * len(conversations), 4096)


def rows(path):
    return [prompt.fields for prompt in loaded(path)[1].train.sources[0]]


def test_tasks_are_rows_that_hold_no_test_and_stay_the_same_when_moved(tmp_path):
    write_task(tmp_path / "a/two", instruction_md="<!-- a canary -->\n# CANARY 1\n\n# Title\nDo it.")
    write_task(tmp_path / "a/deep/one", tests__data__task_toml="", tests__rows_jsonl="{}")
    found = rows(tmp_path / "a")
    assert [(row["task"], row["prompt"]) for row in found] == [("one", "Do one."), ("two", "# Title\nDo it.")]
    assert "/tmp/answer" not in json.dumps(found)
    assert rows(tmp_path / "a/two") == found[1:]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert loaded(tmp_path / "a")[1].train.fingerprint == loaded(tmp_path / "b")[1].train.fingerprint


def test_tasks_at_a_url(tmp_path):
    fsspec.filesystem("memory").put(str(write_task(tmp_path / "one")), "/harbor-tasks/one", recursive=True)
    (row,) = rows("memory://harbor-tasks")
    with tarfile.open(fileobj=BytesIO(archive_of(f"{row['task_folder']}/tests"))) as archive:
        assert archive.extractfile("test.sh").read() == (tmp_path / "one/tests/test.sh").read_bytes()


def test_a_store_may_give_its_times_as_dates(monkeypatch):
    store = fsspec.filesystem("memory")
    store.pipe("/dated/file", b"")
    found = {"/dated/file": store.info("/dated/file") | {"mtime": datetime.fromtimestamp(7, UTC)}}
    monkeypatch.setattr(type(store), "find", lambda *_, **__: found)
    with tarfile.open(fileobj=BytesIO(archive_of("memory://dated"))) as archive:
        assert archive.getmember("file").mtime == 7


def test_a_link_is_copied_as_a_link(tmp_path):
    (tmp_path / "secret").write_text("the job's own")
    (write_task(tmp_path / "one") / "tests/link").symlink_to(tmp_path / "secret")
    assert b"the job's own" not in archive_of(str(tmp_path / "one/tests"))


def test_the_jobs_settings_lie_over_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "of the job")
    config = """
    version = "1.0"
    agent = {timeout_sec = 30}
    [environment]
    docker_image = "own"
    cpus = 2
    memory = "4G"
    workdir = "/app"
    mcp_servers = []
    env = {A = "a", B = "${SECRET:-default}", C = "${GIVEN}"}
    """
    (row,) = rows(write_task(tmp_path / "one", config))
    own = settings_for(AgentContainer(network=True, env={"GIVEN": "c"}), row, "")
    assert (own.image, own.workdir, own.network, own.agent_seconds) == ("own", "/app", True, 30)
    assert own.resources.limits.items() >= {("cpu", "2"), ("memory", "4Gi")}
    assert own.env == {"A": "a", "B": "default", "C": "c", "GIVEN": "c"}
    spec = AgentContainer(imageField="a.b", network=False, workdir="/", env={"C": "${SECRET}"}, resources={})
    over = settings_for(spec, row | {"a": {"b": "other"}}, "")
    assert (over.image, over.workdir, over.network, over.env["C"]) == ("other", "/", False, "of the job")
    (offline,) = rows(write_task(tmp_path / "two"))
    assert not settings_for(AgentContainer(network=True), offline, "").network


REFUSED = {
    "a network": ({"task_toml": '[environment]\ndocker_image = "image"'}, "expects a network.*container.network"),
    "an allowlist": ({"task_toml": '[environment]\nnetwork_mode = "allowlist"'}, "environment.network_mode = 'allow"),
    "gpus": ({"task_toml": OFFLINE + "gpus = 1"}, "environment.gpus = 1 in task.toml"),
    "an unknown key": ({"task_toml": OFFLINE + "novelty = 1"}, "environment.novelty"),
    "steps": ({"task_toml": '[[steps]]\nname = "a"', "instruction_md": None}, "has steps = "),
    "a verifier apart": ({"task_toml": '[verifier]\nenvironment_mode = "separate"'}, "verifier.environment_mode"),
    "a phase's network": ({"task_toml": OFFLINE + '[verifier]\nnetwork_mode = "public"'}, "for its verifier alone"),
    "a user": ({"task_toml": OFFLINE + '[agent]\nuser = "agent"'}, "agent.user = 'agent'"),
    "a variable": ({"task_toml": OFFLINE + '[verifier.env]\nKEY = "${HOME}"'}, r"Set HOME in rewards\[0\].args.env"),
    "compose": ({"environment__docker-compose_yaml": ""}, "environment/docker-compose.yaml"),
    "a shell's entrypoint": ({"environment__Dockerfile": "FROM a\nENTRYPOINT /start"}, "ENTRYPOINT"),
    "ignore rules": ({"tests___harborignore": "a"}, "tests/.harborignore"),
    "no tests": ({"tests__test_sh": None}, "has no tests/test.sh"),
    "no image": ({"task_toml": "[environment]\nallow_internet = false"}, "no docker_image and no environment/Dock"),
    "an option as its image": ({"task_toml": OFFLINE.replace('image"', '--privileged"')}, "no image's name"),
    "a build": (
        {"task_toml": "environment.allow_internet = false", "environment__Dockerfile": ""},
        "no image is built",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, monkeypatch, case):
    monkeypatch.setenv(SERVICE_ENV, "as on Kubernetes")
    files, message = REFUSED[case]
    for name in ("one", "two"):
        write_task(tmp_path / name, **files)
    with pytest.raises(UserError, match=f"Row 0 of .*one.*{message}.*Also refused: two"):
        check_containers(*loaded(tmp_path), has_begun=False)


def test_the_preflight_starts_a_container(engine, tmp_path, caplog):
    tasks = write_task(tmp_path / "one")
    check_containers(*loaded(tasks), has_begun=False)
    with pytest.raises(UserError, match=r"agent.container, tried on row 0 of one: .*no such image"):
        check_containers(*loaded(tasks, image="missing"), has_begun=False)
    check_containers(*loaded(tasks, image="missing"), has_begun=True)
    assert "no such image" in caplog.text


def test_the_examples_solutions_score_1_and_doing_nothing_0(engine, capsys):
    verify_tasks(EXAMPLE, [], limit=None)
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    scores = {line["task"]: (line["empty"], line["solution"]) for line in lines}
    assert scores == {"count-words": (0, 1), "fix-median": (0, 1)}


def test_tests_that_leave_no_reward_are_failures(engine, tmp_path, capsys):
    scripts = {
        "none": ("echo oops; exit 3", "exit code 3, and wrote no /logs/verifier/reward.txt. Its output ends: 'oops"),
        "empty": (": >/logs/verifier/reward.txt", "wrote '' as its reward"),
        "nan": ("echo nan >/logs/verifier/reward.txt", "wrote 'nan"),
        "slow": ("echo 1 >/logs/verifier/reward.txt; sleep 99", "timed out after 1 s"),
        "several": ("""echo '{"a": 1, "b": 0}' >/logs/verifier/reward.json""", "give a, b, but no 'reward'"),
        "generous": (
            """echo 0 >/logs/verifier/reward.txt; echo '{"a": 1}' >/logs/verifier/reward.json""",
            '"empty": 1',
        ),
    }
    for name, (script, _) in scripts.items():
        config = OFFLINE + f"[verifier]\ntimeout_sec = {1 if name == 'slow' else 60}"
        write_task(tmp_path / "tasks" / name, config, tests__test_sh=f"#!/bin/sh\n{script}", solution__solve_sh=None)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(rljob(**job(tmp_path / "tasks"))))
    with pytest.raises(UserError, match="6 of 6 tasks fail"):
        verify_tasks(tmp_path / "job.yaml", [], limit=None)
    for line in capsys.readouterr().out.splitlines():
        assert scripts[json.loads(line)["task"]][1] in line


def verified(folder, capsys, **container):
    """The lines of `rljob verify` for the tasks in `folder/tasks`, by task."""
    (folder / "job.yaml").write_text(yaml.safe_dump(rljob(**job(folder / "tasks", **container))))
    with contextlib.suppress(UserError):
        verify_tasks(folder / "job.yaml", [], limit=None)
    return {line["task"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}


@pytest.mark.parametrize(("keep", "expected"), [(None, (1, 0)), (True, (1, 1)), (False, (0, 0))])
def test_which_processes_run_on_beside_the_tests(engine, tmp_path, capsys, keep, expected):
    server = (
        "python3 -IS -c 'import os, socket; s = socket.create_server((\"127.0.0.1\", 80)); os.fork() or s.accept()'"
    )
    test = "#!/bin/sh\ngrep -qx 'sleep\\|python3' /proc/*/comm; echo $((!$?)) >/logs/verifier/reward.txt"
    for name, solution in {"server": server, "worker": "sleep 99 &"}.items():
        write_task(tmp_path / "tasks" / name, tests__test_sh=test, solution__solve_sh=f"#!/bin/sh\n{solution}")
    lines = verified(tmp_path, capsys, keepProcesses=keep)
    assert (lines["server"]["solution"], lines["worker"]["solution"]) == expected
    assert all(line["sound"] or "keepProcesses" in line["error"] for line in lines.values())


def test_a_reward_that_the_tested_code_writes_does_not_outrank_the_tests(engine, tmp_path, capsys):
    solution = "#!/bin/sh\necho 'echo {\\\"reward\\\": 1} >/logs/verifier/reward.json' >/tmp/program"
    steps = ["sh /tmp/program", "sleep 0.05", "echo 0 >/logs/verifier/reward.txt"]
    for name, order in {"forged": steps, "after-a-fallback": steps[::-1]}.items():
        test = "\n".join(["#!/bin/sh", *order])
        write_task(tmp_path / "tasks" / name, tests__test_sh=test, solution__solve_sh=solution)
    lines = verified(tmp_path, capsys)
    assert (lines["forged"]["solution"], lines["after-a-fallback"]["solution"]) == (0, 1)


def test_a_dockerfiles_entrypoint_has_run_before_the_agent(engine, tmp_path, capsys):
    scripts = {"good": 'sleep 0.2; touch /logs/agent/ready; exec "$@"', "bad": "echo no database; exit 1"}
    for name, script in scripts.items():
        dockerfile = f'FROM a\nENTRYPOINT ["false"]\nENTRYPOINT ["sh", "-c", \\\n  {json.dumps(script)}, "-"]'
        solution = "#!/bin/sh\ncp /logs/agent/ready /tmp/answer"
        write_task(tmp_path / "tasks" / name, environment__Dockerfile=dockerfile, solution__solve_sh=solution)
    lines = verified(tmp_path, capsys)
    assert lines["good"]["sound"]
    assert lines["bad"]["error"].endswith("ENTRYPOINT, which must go on to run its arguments: no database")
