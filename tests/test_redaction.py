import json
import pickle
import subprocess
import sys

import pytest

from rljob.redaction import public_spec, redact, remember_secrets
from rljob_api.job import Spec
from support.tiny import make_spec, spec_fields

SIGNED = "https://bucket.example/a.jsonl?X-Amz-Credential=SECRET_ID/2026/aws4_request&X-Amz-Signature=SECRET_SIG"
CLIENT = {"extra_headers": {"A": "SECRET_J"}, "env": {"A": "SECRET_K"}, "credentials": "SECRET_L", "passwd": "SECRET_M"}
SECTIONS = {
    "env": [{"name": "HF_TOKEN", "value": "SECRET_ENV"}, {"name": "DEBUG", "value": "1"}],
    "data": {"train": [{"path": SIGNED}], "systemPrompt": "See https://example.org/?q=1"},
    "storage": {"uri": "sftp://me:SECRET/PW@host/runs"},
    "rewards": [
        {"type": "http", "args": {"url": "http://u:SECRET_PW@judge/?key=SECRET_KEY", "headers": {"A": "SECRET_A"}}},
        {"type": "python", "function": "a:b", "args": {"api_key": "SECRET_ARG", "max_tokens": 5, "answer_key": "a"}},
        {"type": "python", "function": "a:c", "args": {"auth": "SECRET_I", "client": CLIENT}},
    ],
    "agent": {
        "tools": [
            {"mcp": {"url": "https://tools/mcp", "headers": {"A": "Bearer ${TOKEN}", "B": "Bearer SECRET_B"}}},
            {"mcp": {"command": ["env", "API_TOKEN=SECRET_C", "serve", "--api-key", "SECRET_D", "--token=SECRET_E"]}},
            {"mcp": {"command": ["proxy", "--header", "Authorization: Bearer SECRET_F"]}},
            {"mcp": {"url": "https://tools/mcp?t=SECRET_G", "headers": {"Cookie": "id=SECRET_H; theme=dark"}}},
        ]
    },
    "producers": {"podTemplate": {"spec": {"containers": [{"env": [{"name": "K", "value": "SECRET_POD"}]}]}}},
    "rollout": {"engineArgs": {"hf_token": "SECRET_ENGINE"}},
}


def test_a_public_spec_has_no_secret_and_all_else():
    public = public_spec(make_spec(**SECTIONS).model_dump(mode="json"))
    assert "SECRET" not in json.dumps(public)
    assert public_spec(Spec.model_validate(public).model_dump(mode="json")) == public
    assert public["data"]["train"][0]["path"] == "https://bucket.example/a.jsonl?***"
    assert public["data"]["systemPrompt"] == SECTIONS["data"]["systemPrompt"]
    assert public["rewards"][1]["args"] == {"api_key": "***", "max_tokens": 5, "answer_key": "a"}
    assert public["agent"]["tools"][0]["mcp"]["headers"]["A"] == "Bearer ${TOKEN}"
    plain = make_spec().model_dump(mode="json")
    assert public_spec(plain) == plain


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"cannot read {SIGNED}: 403.", "cannot read https://bucket.example/a.jsonl?***: 403."),
        ("url='s3://key:se@cret@bucket/x'", "url='s3://***@bucket/x'"),
        ("['https://me:it's@host/x?sig=a'b']", "['https://***@host/x?***']"),
        ("https://token@host:8080/x", "https://***@host:8080/x"),
        ("hf://datasets/org/name@main/a.csv", None),
        ("http://judge:8000/users/@me. Is 7 + 5 = 12?", None),
    ],
)
def test_a_url_loses_its_credentials(text, shown):
    assert redact(text) == redact(redact(text)) == (shown or text)


def test_a_remembered_secret_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("TOKEN", "SECRET_TOKEN\n")
    remember_secrets(make_spec(**SECTIONS).model_dump(mode="json"))
    secrets = "SECRET_SIG SECRET_PW SECRET_A SECRET_B SECRET_D SECRET_ARG t=SECRET_G SECRET_H"
    assert redact(f"Step 1: SECRET_ENV SECRET_TOKEN {secrets}") == "Step 1: ${HF_TOKEN} ${TOKEN}" + 8 * " ***"


@pytest.mark.parametrize(
    ("sections", "options"),
    [
        ({"env": [{"name": "PIN", "value": 73737373}]}, []),
        ({"rewards": [{"type": "http", "args": {"url": "judge/?key=73737373"}}]}, []),
        ({"agent": {"tools": [{"mcp": {"url": "ws://tools/?key=73737373"}}]}}, []),
        ({}, ["--set", "env[3].value=73737373"]),
        ({"env": [{"name": "KEY", "value": "73737373"}], "rewards": [{"type": "python", "function": "mine:f"}]}, []),
    ],
)
def test_an_error_does_not_quote_a_secret(sections, options, tmp_path):
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "spec": spec_fields(**sections)}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    (tmp_path / "mine.py").write_text("raise ValueError('bad key 73737373')")
    command = [sys.executable, "-m", "rljob", "score", "job.yaml", "rows.jsonl", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "rows.jsonl" not in done.stderr
    assert "73737373" not in done.stderr


def test_a_workers_log_does_not_quote_a_secret():
    code = """
import logging, pickle, sys, types
from rljob.cluster import actors
actors._device_info = lambda: types.SimpleNamespace(devices={})  # which only Ray knows
actors.Worker()._prepare(actors.WorkerConfig(pickle.load(sys.stdin.buffer), None, 1024))
logging.warning("Cannot write to s3://me:PASSWORD@host with 73737373")
"""
    spec = make_spec(env=[{"name": "KEY", "value": "73737373"}])
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(spec), capture_output=True)
    assert done.stderr.decode().endswith("Cannot write to s3://***@host with ${KEY}\n")
