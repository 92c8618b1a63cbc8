import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rljob.cli.manifest import check_job
from rljob.driver.preflight import preflight
from rljob.models.shape import Shape
from rljob.profiler.capacity import needs, warn_of_memory
from rljob.profiler.estimate import LIVE_VERSIONS, estimate_rank
from rljob.profiler.gauge import GIB, Gauge
from rljob.weights.format import WeightShard
from rljob.weights.store import BASE_MODEL, WeightStore
from rljob_api.model import Model
from rljob_api.pods import ACCELERATOR_MEMORY_ENV, POD_MEMORY_ENV, bytes_of
from rljob_operator.children.blueprint import Blueprint
from rljob_operator.children.memory import memory_of, pod_memory
from rljob_operator.children.pod import pod_template
from rljob_operator.settings import Settings
from support.runs import write_job
from support.tiny import make_spec, write_model
from support.weight_versions import Policy

# The sizes of Llama 3 8B, which the tiny model's config takes as overrides.
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": False}


def large(tiny_model, lora=None, **sections):
    fields = make_spec(tiny_model, **sections).model_dump()
    fields["model"] |= {"configOverrides": LARGE, "lora": lora}
    return type(make_spec()).model_validate(fields)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mixtral", "qwen3_moe", "gpt2", "phi3", "qwen3_next"])
def test_parameters_are_counted_on_the_meta_device(tmp_path, family):
    config = AutoConfig.for_model(family, num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config).num_parameters()
    assert Shape.of(Model(name=str(tmp_path))).parameters == real


def test_the_state_is_what_the_manual_says(tiny_model):
    def state(**sections):
        return estimate_rank(large(tiny_model, **{"consumers": {"gpus": 8}} | sections), 100, 100).sharded * 8 / 8.03e9

    assert state() == pytest.approx(18, rel=0.01)
    assert state(training={"weightDelta": "offload"}) == pytest.approx(16, rel=0.01)
    assert state(training={"offload": True}) == pytest.approx(10, rel=0.01)
    assert state(algorithm={"kl": {"coefficient": 0.1}}) == pytest.approx(20, rel=0.01)
    assert state(algorithm={"kl": {"coefficient": 0.1}}, reference={"role": {}}) == pytest.approx(18, rel=0.01)
    assert state(lora={}, algorithm={"kl": {"coefficient": 0.1}}) == pytest.approx(2.1, rel=0.01)


def test_each_remedy_lowers_the_activations(tiny_model):
    def activations(split=None, **training):
        settings = {"promptsPerStep": 512, "activationCheckpointing": False, "compile": False} | training
        spec = large(tiny_model, training=settings, consumers={"gpus": 8, "parallelism": split or {}})
        return estimate_rank(spec, 200, 30_000).parts["activations"]

    assert activations(activationCheckpointing=True) < activations() / 10
    assert activations({"sequence": 8}, maxTokensPerMicrobatch=4096) < activations() / 7
    assert activations({"tensor": 8}) < activations() / 2
    assert activations(compile=True, activationCheckpointing=True) < activations(compile=True) / 8 < activations() / 9


def test_a_role_that_cannot_fit_is_warned_of(tiny_model, monkeypatch):
    def warnings(consumers):
        pools = [{"name": "h100", "acceleratorMemory": "80Gi"}]
        plan = preflight(large(tiny_model, consumers=consumers, nodePools=pools, producers={"gpus": 1}), None)
        return " ".join(warning for need in needs(plan, local=False) for warning in need.warnings)

    assert "consumers will probably not fit" in warnings({"gpus": 1, "pool": "h100"})
    assert not warnings({"gpus": 4, "pool": "h100"})
    assert "resources.limits.memory from 64.0 GiB" in warnings({"gpus": 4, "resources": {"limits": {"memory": "64Gi"}}})
    monkeypatch.setenv(ACCELERATOR_MEMORY_ENV, json.dumps({"producer": 12 * GIB}))
    assert "producers will probably not fit" in warnings({"gpus": 4})


@pytest.mark.parametrize(
    ("role", "pod", "remedy"),
    [
        ("consumer", {"request": 64, "store": 200}, "Raise consumers.resources.requests.memory from 64.0 GiB."),
        ("consumer", {"request": 64, "limit": 100, "store": 50}, "Raise consumers.resources.limits.memory from 100.0"),
        ("consumer", {"request": 400, "store": 20}, "Raise consumers.sharedMemory to"),
        ("consumer", {"request": 400, "store": 200}, None),
        ("producer", {"request": 8, "store": 48}, "Raise producers.resources.requests.memory from 8.0 GiB."),
        ("driver", {"request": 1, "store": 8}, "Raise driver.resources.requests.memory from 1.0 GiB."),
        ("driver", {"request": 64, "store": 1}, "Raise driver.sharedMemory"),
    ],
    ids=str,
)
def test_a_pod_is_held_to_what_the_operator_says_it_has(tiny_model, monkeypatch, role, pod, remedy):
    sections = {"training": {"promptsPerStep": 2048}, "rollout": {"samplesPerPrompt": 128, "maxNewTokens": 1000}}
    plan = preflight(large(tiny_model, consumers={"gpus": 8}, producers={"gpus": 1}, **sections), None)
    monkeypatch.setenv(POD_MEMORY_ENV, json.dumps({role: {name: size * GIB for name, size in pod.items()}}))
    warnings = [warning for need in needs(plan, local=False) for warning in need.warnings]
    assert remedy in warnings[0] if remedy else not warnings


def test_pods_that_request_what_the_driver_reports_get_no_warning(tiny_model, monkeypatch, caplog):
    """From the operator to the driver and back, for pods that nobody has sized."""
    sections = {"consumers": {"gpus": 1}, "producers": {"gpus": 1}, "storage": {"persistentVolumeClaim": "runs"}}
    spec = large(
        tiny_model,
        training={"promptsPerStep": 2048},
        rollout={"samplesPerPrompt": 128, "maxNewTokens": 1000},
        **sections,
    )
    plan = preflight(spec, None)
    job = Blueprint({"name": "job"}, spec, Settings())

    def report(told):
        monkeypatch.setenv(POD_MEMORY_ENV, json.dumps(told))
        caplog.clear()
        found = warn_of_memory(plan, local=False)
        return found, " ".join(message for message in caplog.messages if not message.startswith("driver"))

    fixed = {"requestFollows": False, "largestStore": 0}  # as from an operator that sizes nothing
    _, warnings = report({role: pod | fixed for role, pod in pod_memory(job).items()})
    assert "Raise producers.resources.requests.memory" in warnings and "Raise consumers.sharedMemory" in warnings
    reported, warnings = report(pod_memory(job))
    assert not warnings and reported["consumer"].disk == 0  # the model is a folder

    sized = job.sized(reported)
    made = {name: pod_template(sized, role, {}, {})["spec"] for name, role in sized.workers.items()}
    assert not report({name: memory_of(pod).model_dump() for name, pod in made.items() if name != "producer"})[1]


def test_a_producer_requests_no_memory_for_copies_that_ray_can_drop(tiny_model, monkeypatch):
    spec = large(tiny_model, consumers={"gpus": 8}, producers={"gpus": 1})
    monkeypatch.setenv(POD_MEMORY_ENV, json.dumps(pod_memory(Blueprint({"name": "job"}, spec, Settings()))))
    plan = preflight(spec, None)
    (need,) = (each for each in needs(plan, local=False) if each.role == "producer")
    requested = warn_of_memory(plan, local=False)["producer"].memory * 2**20
    assert requested == pytest.approx(need.estimate.outside_store + need.estimate.pinned, abs=2**20)
    assert requested < need.pod_bytes - 4 * GIB


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_pod_needs_disk_for_each_hub_model_that_it_loads(tiny_model, tmp_path, monkeypatch, is_sharded):
    """The hub's cache is made by hand, with all but the weights, as the preflight leaves it."""
    commit = "a" * 40
    for name in ("policy", "teacher"):
        folder = tmp_path / f"models--org--{name}/snapshots/{commit}"
        shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((folder / "config.json").read_text()) | LARGE | {"dtype": "bfloat16", "layer_types": None}
        (folder / "config.json").write_text(json.dumps(config))
        if is_sharded:
            index = {"metadata": {"total_size": 16_060_000_000}, "weight_map": {"weight": "model-1.safetensors"}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    plan = preflight(make_spec(tiny_model), None)
    models = {name: {"name": f"org/{name}", "revision": commit} for name in ("policy", "teacher")}
    fields = plan.spec.model_dump() | {"model": models["policy"], "teacher": {"model": models["teacher"]}}
    reported = warn_of_memory(replace(plan, spec=type(plan.spec).model_validate(fields)), local=False)
    gigabytes = {role: max(need.disk - 2048, 0) * 2**20 / 1e9 for role, need in reported.items()}
    assert gigabytes == pytest.approx({"producer": 16.06, "consumer": 32.12, "driver": 0}, rel=0.01)


def test_the_store_holds_no_more_versions_than_are_counted(tiny_model):
    peaks = []
    for share in (0.01, 0.03, 0.09):
        policy = Policy(tiny_model, torch.bfloat16)
        store = WeightStore()
        sizes = []
        for step in range(1, 36):
            chunks = policy.step(share)
            size = sum(chunk.size for chunk in chunks)
            held = store.route(BASE_MODEL, store.version_at(step - 1)) if sizes else []
            sizes.append(size + sum(chunk.size for chunk in held))
            store.add(step, [WeightShard(chunks, size, is_snapshot=chunks[0].slices[0].gaps is None)])
        peaks.append(max(sizes) / sizes[0])
    assert LIVE_VERSIONS - 0.3 < max(peaks) <= LIVE_VERSIONS


def test_a_delta_net_has_a_state_in_place_of_a_cache(tmp_path):
    shape = Shape.of(Model(name=write_model(tmp_path, "qwen3_next")))
    assert shape.cached(tensor=1, is_latent=True) == 2 * 2 * 32  # the one layer of attention
    assert shape.cached(tensor=4, is_latent=True) == 2 * 32  # whose two key heads each have two ranks
    assert shape.state_bytes(tensor=1) == 4 * 4 * 32 * 32


def test_check_shows_every_role(tiny_model, tmp_path, capsys):
    job = write_job(tmp_path, tiny_model, algorithm={"name": "ppo"}, critic={"role": {}})
    check_job(job, [], 0)
    out, err = capsys.readouterr()
    assert not out and all(f"\n  {role}: " in err for role in ("producer", "consumer", "critic", "driver"))
    check_job(job, ["kind=RLProfile"], 0)
    assert "3 setups" in capsys.readouterr().err


def test_quantities():
    assert [*map(bytes_of, ["80Gi", "1.5k", "2Ki", "3M", "1e3", "2000m"])] == [80 * GIB, 1500, 2048, 3e6, 1000, 2]


@pytest.mark.gpu
def test_the_gauge_measures_and_limits_a_gpu():
    gauge = Gauge(torch.device("cuda", 0), 2 * GIB, 0)
    try:
        gauge.reset()
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
        assert gauge.peak() >= GIB
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
