"""Finding models, with the real hub client against a hub on loopback."""

import contextlib
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

from rljob.errors import UserError
from rljob.models.checks import check_trainable
from rljob.models.families import context_length
from rljob.models.loading import ModelFiles, empty_model
from rljob.models.resolve import load_config, model_folder, resolve_model
from rljob.producer.engines.vllm.launch import check_vllm_model
from rljob_api.job import Spec
from rljob_api.model import Model
from support.tiny import spec_fields, write_model, write_whole_model

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], dict(self.server.files)
        if "acme/pickled" in path:
            files["pytorch_model.bin"] = files.pop("model.safetensors")
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "acme/" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/v9"):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)} for key, data in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode())
        elif "acme/gated" in path:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name in files:
            self.answer(200, files[name], {"ETag": f'"{digest(files[name])}"'})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """Calling it takes the hub off the network."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {file.name: file.read_bytes() for file in Path(tiny_model).iterdir()}
    server.files |= {"onnx/config.json": b"{}", "onnx/model.onnx": b"large", "consolidated.safetensors": b"large"}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_the_reference_and_the_critic_are_pinned_too(hub, tiny_model):
    beside = {part: {"model": {"name": "acme/tiny"}} for part in ("reference", "critic")}
    spec = check_trainable(Spec.model_validate(spec_fields(tiny_model, algorithm={"name": "ppo"}, **beside)))
    assert spec.reference.model.revision == spec.critic.model.revision == COMMIT


def test_a_hub_model_is_pinned_fetched_sparingly_and_then_works_offline(hub, tiny_model):
    def names(folder):
        return {path.name for path in Path(folder).iterdir()}

    resolved = resolve_model(Model(name="acme/tiny"))
    assert (resolved.revision, context_length(load_config(resolved))) == (COMMIT, 1024)
    assert names(model_folder(resolved, weights=False)) == names(tiny_model) - {"model.safetensors"}
    assert names(folder := model_folder(resolved)) == names(tiny_model)
    hub()
    assert resolve_model(Model(name="acme/tiny")) == resolved and model_folder(resolved) == folder
    with pytest.raises(UserError, match="not in the cache and could not be fetched"):
        resolve_model(Model(name="acme/other"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "nobody/tiny"}, "neither a folder nor a model on the hub"),
        ({"name": "not a name"}, "neither a folder nor a model on the hub"),
        ({"name": "./absent"}, "there is no folder"),
        ({"name": "acme/gated"}, "is gated"),
        ({"name": "acme/pickled"}, "has no model.safetensors"),
        ({"name": "acme/tiny", "revision": "v9"}, "model.revision: .* no branch"),
        ({"name": "acme/tiny", "configOverrides": {"hiden_size": 3}}, "configOverrides: .* no 'hiden_size'"),
        ({"name": "acme/tiny", "configOverrides": {"hidden_size": "big"}}, "configOverrides: .*hidden_size"),
    ],
)
def test_a_model_that_cannot_be_had(hub, fields, message):
    with pytest.raises(UserError, match=message):
        resolve_model(Model(**fields))


def changed(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "decoder-only"),
        ({"model_type": "bert"}, "decoder-only"),
        ({"model_type": "paligemma"}, "of the families gemma3, idefics3, llava, qwen2_5_vl"),
        ({"model_type": "novel"}, "cannot read the config"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "model.trustRemoteCode"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_a_model_that_cannot_be_trained(tiny_model, tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        resolve_model(Model(name=changed(tiny_model, tmp_path, **config)))


@pytest.mark.parametrize(
    ("name", "message"), [("config.json", "no config.json"), ("model.safetensors", "no model.saf")]
)
def test_a_folder_that_lacks_a_file(tiny_model, tmp_path, name, message):
    Path(changed(tiny_model, tmp_path), name).unlink()
    with pytest.raises(UserError, match=message):
        resolve_model(Model(name=str(tmp_path)))


def test_overrides_reach_the_config_and_the_context(tiny_model):
    model = Model(name=tiny_model, configOverrides={"max_position_embeddings": 77})
    assert context_length(load_config(resolve_model(model))) == load_config(model).max_position_embeddings == 77


@pytest.mark.parametrize(
    ("key", "given", "read"),
    [
        ("router_aux_loss_coef", 0, 0.0),
        ("rms_norm_eps", 1, 1.0),
        ("max_position_embeddings", 2e3, 2000),
        ("mlp_only_layers", [1.0], [1]),
        ("num_experts", 2, 2),  # which has a second name
        ("num_local_experts", 2, 2),
        ("max_position_embeddings", 0.5, None),
        ("router_aux_loss_coef", True, None),
    ],
)
def test_an_override_takes_the_type_of_number_that_its_field_has(tmp_path, key, given, read):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe", "num_experts": 4}')
    model = Model(name=str(tmp_path), configOverrides={key: given})
    with pytest.raises(UserError, match=key) if read is None else contextlib.nullcontext():
        assert repr(getattr(load_config(model), key)) == repr(read)


def test_an_override_of_a_part_keeps_the_parts_other_values(tmp_path):
    folder = write_whole_model(tmp_path, "gemma3")
    text = load_config(Model(name=folder, configOverrides={"text_config": {"rms_norm_eps": 1}})).text_config
    assert (repr(text.rms_norm_eps), text.num_hidden_layers) == ("1.0", 2)
    with pytest.raises(UserError, match=r"Write \{text_config: \{rms_norm_eps"):
        load_config(Model(name=folder, configOverrides={"rms_norm_eps": 1}))
    with pytest.raises(UserError, match=r"text_config in .* has no 'rms_nrom_eps'"):
        load_config(Model(name=folder, configOverrides={"text_config": {"rms_nrom_eps": 1}}))


@pytest.mark.parametrize("part", ["reference", "critic"])
@pytest.mark.parametrize(
    ("field", "value"), [("chatTemplate", "{{ 1 }}"), ("chatTemplateArgs", {"a": 1}), ("imageProcessorArgs", {"a": 1})]
)
def test_a_model_that_reads_the_policys_tokens_has_no_template_of_its_own(tiny_model, part, field, value):
    model = {"name": tiny_model, field: value}
    fields = spec_fields(tiny_model, algorithm={"name": "ppo"}, **{part: {"model": model}})
    with pytest.raises(UserError, match=f"^{part}.model.{field} is set"):
        check_trainable(Spec.model_validate(fields))
    check_trainable(Spec.model_validate(fields | {"model": model}))


def test_the_preflight_knows_the_bias_that_vllm_lacks(tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    spec = Spec.model_validate(spec_fields(write_model(tmp_path, "qwen3_moe", attention_bias=True, **experts)))
    with pytest.raises(UserError, match=r"o_proj.bias.*Set rollout.engine to transformers"):
        check_vllm_model(spec)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 5e5},
    ],
    ids=["transformers 5", "transformers 4"],
)
def test_another_rope_scaling_keeps_the_models_theta(tiny_model, tmp_path, stored, key):
    scaling = {"rope_type": "linear", "factor": 2.0}
    model = Model(name=changed(tiny_model, tmp_path, **stored), configOverrides={key: dict(scaling)})
    assert load_config(model).rope_parameters == scaling | {"rope_theta": 5e5}
    assert model.config_overrides == {key: scaling}


@pytest.mark.parametrize(
    ("overrides", "cut", "message"),
    [
        ({"num_hidden_layers": 3}, None, "lack model.layers.2"),
        ({"vocab_size": 9}, None, "shape"),
        ({}, -9, "Cannot read"),
    ],
)
def test_weights_that_do_not_fit_are_never_made_up(tiny_model, tmp_path, overrides, cut, message):
    weights = Path(changed(tiny_model, tmp_path), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:cut])
    model = Model(name=str(tmp_path), configOverrides=overrides)
    with pytest.raises(UserError, match=message):
        files = ModelFiles(model, empty_model(model, torch.float32))
        list(files.read(files.shapes))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_stored_too_must_be_the_embedding(tiny_model, tmp_path, factor):
    file = Path(changed(tiny_model, tmp_path), "model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}, file)
    model = Model(name=str(tmp_path))
    with pytest.raises(UserError, match="tie_word_embeddings") if factor == 2 else contextlib.nullcontext():
        assert "lm_head.weight" not in ModelFiles(model, empty_model(model, torch.float32)).shapes


def split(**sizes):
    return {"consumers": {"replicas": 24, "parallelism": sizes}}


@pytest.mark.parametrize(
    ("config", "model", "sections", "message"),
    [
        ({}, {}, split(tensor=4), "tensor is 4. Use a divisor of the model's 2 key-value heads"),
        ({}, {}, split(sequence=3), "4 attention heads"),
        ({}, {}, split(pipeline=3), "at most the 2 layers"),
        ({"model_type": "gpt2"}, {}, split(pipeline=2), "no pipeline plan for a gpt2 model"),
        (
            {},
            {},
            {"algorithm": {"name": "ppo"}, "critic": {"role": split(sequence=3)["consumers"]}},
            "^critic.role.par",
        ),
        ({}, {}, {"visionEncoder": {}}, "text alone"),
        ({}, {"lora": {"targetModules": ["query"]}}, {}, "no 'query'. Choose from down_proj, "),
        ({}, {}, {"algorithm": {"loss": {"function": "math:pi"}}}, "not a function"),
        ({}, {}, {"algorithm": {"name": "ppo"}, "critic": {"model": {"name": "./absent"}}}, "critic.model.name: there"),
    ],
)
def test_the_preflight_refuses(tiny_model, tmp_path, config, model, sections, message):
    fields = spec_fields(**sections) | {"model": {"name": changed(tiny_model, tmp_path, **config)} | model}
    with pytest.raises(UserError, match=message):
        check_trainable(Spec.model_validate(fields))


def test_a_reference_needs_the_policys_vocabulary(tiny_model, tmp_path):
    reference = {"model": {"name": changed(tiny_model, tmp_path, vocab_size=100)}}
    with pytest.raises(UserError, match=r"reference.model.name: .* knows 100 tokens"):
        check_trainable(Spec.model_validate(spec_fields(tiny_model, algorithm={"name": "rloo"}, reference=reference)))
