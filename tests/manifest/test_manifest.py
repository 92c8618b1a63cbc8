import pytest

from rljob_api.errors import UserError
from rljob_api.manifest import load_document, load_job

JOB = """\
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: sums}
spec:
  model: {name: org/model}
  data:
    train: [&source {path: sums.jsonl}]
    eval: [*source]
  rewards: [{type: math}]
  training: {steps: 3, learningRate: 1e-6}
"""
INDENTED = JOB.replace("\n", "\n  ")
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.fixture
def path(tmp_path):
    def write(text=JOB):
        (tmp_path / "job.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "job.yaml"

    return write


@pytest.mark.parametrize(
    "text",
    [
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\nkind: ConfigMap\n---\n{JOB}---\n# nothing\n",
        f"apiVersion: v1\nkind: List\nitems:\n- {INDENTED}",
        JOB.replace("name: sums", "name: sums, creationTimestamp: 2026-01-02T03:04:05Z") + "status: {phase: Running}",
        JOB + "  rollout:\n  evaluation: {temperature: null}\n",
        JOB.replace("[*source]", "[{<<: *source}]"),
    ],
)
def test_the_same_job_however_it_was_saved(path, text):
    assert load_job(path(text)).spec == load_job(path()).spec


def test_values_are_read_as_kubectl_reads_them_but_cells_stay_as_typed(path):
    values = "{a: 1e-6, b: 12:30, c: 2026-01-02, d: no, e: 007, 4: 1.5}"
    spec = load_document(path(), [f"rewards.0.args={values}", f"data.train=[{{rows: [{values}]}}]"])["spec"]
    assert spec["rewards"][0]["args"] == {"a": 1e-6, "b": "12:30", "c": "2026-01-02", "d": False, "e": 7, "4": 1.5}
    assert spec["data"]["train"][0]["rows"] == [spec["rewards"][0]["args"] | {"a": "1e-6", "d": "no", "e": "007"}]
    spec = load_document(path(), ["data.train=[{rows: [{a: [3.10, true, 1e3, -0, 3.1, -4, 2.0, null]}]}]"])["spec"]
    assert spec["data"]["train"][0]["rows"] == [{"a": ["3.10", True, "1e3", "-0", 3.1, -4, 2.0, None]}]


def test_overrides(path):
    overrides = [
        "data.train[0].limit=5",
        "spec.rewards.1={type: exact}",
        "rewards[0]=null",
        "training.learningRate=null",
        "rollout.stop.0=a=b",
        "checkpoint.keep=null",
        'code.files["a.py"]=x = 1',
        "metadata.name=other",
    ]
    document = load_document(path(), overrides)
    assert document["metadata"] == {"name": "other"}
    assert document["spec"] == {
        "model": {"name": "org/model"},
        "data": {"train": [{"path": "sums.jsonl", "limit": 5}], "eval": [{"path": "sums.jsonl"}]},
        "rewards": [{"type": "exact"}],
        "training": {"steps": 3},
        "rollout": {"stop": ["a=b"]},
        "code": {"files": {"a.py": "x = 1"}},
    }


def test_local_paths_start_at_the_manifest(path, tmp_path):
    assert load_job(path()).spec.model.name == "org/model"
    (tmp_path / "org/model").mkdir(parents=True)
    sources = "[{path: org/set}, {path: 'data/*'}, {path: 's3://b/a.csv'}, {path: ../up.csv}]"
    spec = load_job(path(), [f"data.train={sources}", "checkpoint.resumeFrom=runs/a"]).spec
    assert (spec.model.name, spec.checkpoint.resume_from) == (f"{tmp_path}/org/model", f"{tmp_path}/runs/a")
    assert load_job(path(), ["tracking.tensorboard.path=tb"]).spec.tracking.tensorboard.path == f"{tmp_path}/tb"
    expected = ["org/set", f"{tmp_path}/data/*", "s3://b/a.csv", f"{tmp_path.parent}/up.csv"]
    assert [source.path for source in spec.data.train] == expected


def test_a_path_in_an_override_may_start_at_the_current_folder(path, tmp_path, monkeypatch, caplog):
    shell = tmp_path / "shell"
    for folder in (shell / "runs/a/checkpoints", shell / "runs/both", tmp_path / "runs/both", shell / "tb"):
        folder.mkdir(parents=True)
    (shell / "sums.jsonl").touch()
    monkeypatch.chdir(shell)

    def forked(location):
        return load_job(path(), [f"checkpoint.resumeFrom={location}"]).spec.checkpoint.resume_from

    assert forked("runs/a/checkpoints/step-9") == f"{shell}/runs/a/checkpoints/step-9" and not caplog.text
    assert forked("runs/both") == f"{tmp_path}/runs/both" and "both here and beside the manifest" in caplog.text
    spec = load_job(path(), ["data.eval=[{path: '*.jsonl'}]", "tracking.tensorboard.path=tb"]).spec
    assert (spec.data.train[0].path, spec.data.eval[0].path) == (f"{tmp_path}/sums.jsonl", f"{shell}/*.jsonl")
    assert spec.tracking.tensorboard.path == f"{tmp_path}/tb"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.learning_rate=1", r"yaml: spec.training.learning_rate is not a field. Did you mean learningRate\?$"),
        ("rollout.minP=0.1", "minP is not a field: sampling takes no min-p"),
        ("evaluation.top_k=5", "top_k is not a field. Did you mean topK"),
        ("rollout.groupBy=a", "Did you mean spec.evaluation.groupBy"),
        ("rollout.beams=5", "The fields here are"),
        ("rollout.promptsPerStep=1", "Did you mean spec.training.promptsPerStep"),
        ("model={nmae: x}", r"yaml: spec.model.nmae is not a field. Did you mean name\?$"),
        ("rewards.0.type=maths", r"spec.rewards\[0\].type is 'maths', but it should be .* Did you mean math"),
        ("training.steps=0", "spec.training.steps is 0, but it should be greater"),
        ("rewards.0.memoryLimit=2048", r"rewards\[0\].memoryLimit: 2048 is less than 16Mi. Give it a unit"),
        ("model.revision=123", "Put it in quotes"),
        ("model=null", "spec.model is missing"),
        ("rewards=null", "needs data.train and rewards"),
        ("rewards.0.type=python", "needs a function"),
        ("data.train=[{name: a, rows: []}, {name: a, rows: []}]", "two sources in train are named 'a'"),
        ("code.files={../a.py: x}", "cannot be a file's name"),
        ("data.train.limit=1", r"is a list of 1. Give an index"),
        ("training.steps.x=1", "has no field `x`"),
        ("training.steps", "write FIELD=VALUE"),
        ("rollout.stop=[", "not valid YAML"),
    ],
)
def test_a_mistake_names_the_field_and_the_remedy(path, override, message):
    with pytest.raises(UserError, match=message):
        load_job(path(), [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "  rewards: []\n", "`rewards` is set twice, on lines 9 and 11"),
        (f"{JOB}---\n{JOB}", "holds 2 RLJobs"),
        ("kind: Pod", "holds Pod, but no RLJob"),
        ("", "no RLJob"),
        (JOB.replace("  model", "\tmodel"), "line 5 is not valid YAML"),
        (JOB.replace("org/model", "{{ model }}"), "line 5: a key must be text"),
        (f"# café\n{JOB}".encode("cp1252"), "Save it as UTF-8"),
        ("a: !!python/object:os.system x", "is not allowed"),
        ("a: !!binary aGk=", "tag"),
        ("a: &a [*a]", "nested more than 64"),
        pytest.param("[" * 65 + "]" * 65, "nested more than 64", id="deep"),
        pytest.param("[" * 100_000, "nest", id="very deep"),
        pytest.param(BOMB, "over 500,000 values", id="aliases"),
        pytest.param("#" * 2**21, "is over 1,572,864 bytes", id="large"),
    ],
)
def test_a_file_that_cannot_be_a_job_is_refused(path, text, message):
    with pytest.raises(UserError, match=message):
        load_job(path(text))
