import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from rljob.errors import UserError
from rljob.models.fingerprint import local_fingerprints, model_fingerprint
from rljob_api.model import Model
from support.tiny import make_spec


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model", copy_function=shutil.copyfile)


def of(folder):
    return model_fingerprint(Model(name=str(folder)))


def test_the_same_model_in_other_files_is_the_same(folder, tiny_model):
    tensors = load_file(f"{tiny_model}/model.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "9"}))
    assert of(folder) == of(tiny_model)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_change_to_any_one_tensor_shows(folder, tiny_model, monkeypatch, is_large):
    """In a small model one number is enough. In a large one, it must be the tensor as a whole."""
    if is_large:
        monkeypatch.setattr("rljob.models.fingerprint.WHOLE_BYTES", 0)
    before = of(folder)
    tensors = load_file(f"{tiny_model}/model.safetensors")
    for name, tensor in tensors.items():
        changed = tensor.clone()
        changed.view(-1)[slice(None) if is_large else -1] += 1e-3
        save_file(tensors | {name: changed}, folder / "model.safetensors")
        assert of(folder)["weights"] != before["weights"], name


@pytest.mark.parametrize(
    ("file", "old", "new", "part"),
    [("config.json", '"silu"', '"gelu"', "weights"), ("chat_template.jinja", "assistant", "model", "tokenizer")],
)
def test_the_config_and_the_template_count(folder, file, old, new, part):
    before = of(folder)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert [key for key, digest in of(folder).items() if digest != before[key]] == [part]


def test_every_local_model_of_a_job_has_one(tiny_model):
    local = {"model": {"name": tiny_model}}
    spec = make_spec("org/on-the-hub", rewards=[{"type": "exact"}, {"type": "model"} | local], critic=local)
    assert set(local_fingerprints(spec)) == {"rewards.1.model", "critic.model"}


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1", b"\2\0\0\0\0\0\0\0[]"])
def test_what_is_no_safetensors_file_is_named(folder, content):
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=r"model\.safetensors is missing, or is no safetensors file"):
        of(folder)
