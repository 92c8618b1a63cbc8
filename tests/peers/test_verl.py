"""`rljob import verl`."""

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from rljob.core.recipe import AdvantageRecipe, KLRecipe, LossRecipe, recipe_of
from rljob.errors import UserError
from rljob.peers.hydra import compose, parse_value, resolved
from rljob.peers.verl import import_verl
from rljob.peers.verl_settings import ACTOR, CORRECTION, MODEL, OVERLONG, ROLLOUT, VERL
from rljob_api.job import RLJob
from support.runs import Command
from support.scripted_engine import ScriptedEngine, checked_data, producing, tool_call

GRPO = ["algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4", f"{MODEL}.path=org/model"]
TOOLS = """
tools:
  - class_name: kit.Echo
    config: {type: native}
    tool_schema: {type: function, function: {name: echo, description: Echoes., parameters: {type: object}}}
"""
KIT = """
class Echo:
    def __init__(self, config, tool_schema): self.tool_schema = tool_schema
    async def create(self, **kwargs): return 1, None
    async def execute(self, instance, parameters): return parameters["word"] * 200, 0, {}
    async def release(self, instance): ...
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.yaml").write_text(TOOLS)
    (tmp_path / "kit.py").write_text(KIT)
    return tmp_path


def spec_of(*arguments):
    return RLJob.model_validate(import_verl([*GRPO, *arguments]).manifest).spec


def named(*arguments):
    return {note.subject for note in import_verl([*GRPO, *arguments]).notes} - {"The default reward"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("-1", -1),
        ("1_000", 1000),
        ("007", "007"),
        ("FALSE", False),
        ("null", None),
        ("no", "no"),
        ("", ""),
        ("'1'", "1"),
        ("0.5_2.0", "0.5_2.0"),
        ("hdfs://a/b=c d", "hdfs://a/b=c d"),
        (r"a\,b", "a,b"),
        (r'"say \"a, b\""', 'say "a, b"'),
        ("['/a/x.parquet', \"b\", c/d ]", ["/a/x.parquet", "b", "c/d"]),
        ("[]", []),
        ("{a: 1, b:[2,{c:true}], d: {}}", {"a": 1, "b": [2, {"c": True}], "d": {}}),
        ("${oc.env:HOME,x}/data", "${oc.env:HOME,x}/data"),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    parsed = parse_value(text, "key")
    assert parsed == value and type(parsed) is type(value)


def test_overrides_are_laid_over_a_config_and_its_defaults_list(folder, monkeypatch):
    monkeypatch.setenv("WHERE", "/data")
    (folder / "conf/engine").mkdir(parents=True)
    (folder / "conf/engine/small.yaml").write_text("size: 1\nsame: ${.size}")
    (folder / "conf/base.yaml").write_text("defaults: [main, {engine@a.engine: small}]\na: {b: 1, c: 1, d: 1}")
    (folder / "conf/own.yaml").write_text("hydra: {searchpath: []}\ndefaults: [base, _self_]\na: {c: 1e-3}")
    words = ["--config-path", "conf", "--config-name=own.yaml", " ", "a.b=2", "++a.b=3", "~a.d", "+a={e:'${x}'}"]
    written = compose([*words, "f=${oc.env:WHERE}/${a.b}", "g=${oc.select:h,7}"], ["main"])
    assert resolved(written, {"x": 5}) == {
        "a.engine.size": 1,
        "a.engine.same": 1,
        "a.b": 3,
        "a.c": 1e-3,
        "a.d": None,
        "a.e": 5,
        "f": "/data/3",
        "g": 7,
    }


def test_verls_defaults_are_carried_over():
    spec = spec_of()
    recipe = recipe_of(spec)
    assert recipe.loss == LossRecipe(dual_clip=3, normalization="token", importance_level="none")
    assert (recipe.advantage, recipe.has_reference, recipe.updates, recipe.passes) == (AdvantageRecipe(), False, 4, 1)
    assert (spec.training.optimizer.weight_decay, spec.training.epochs, spec.training.prompts_per_step) == (
        0.01,
        30,
        1024,
    )
    assert (spec.producers.colocate, spec.staleness_bound, spec.consumers.ranks) == (True, 0, 8)
    assert (spec.evaluation.before_training, spec.evaluation.temperature, spec.evaluation.group_by) == (
        True,
        0,
        "data_source",
    )
    assert spec.model.name == "org/model" and not named()


def test_ppo_has_verls_critic_and_no_kl():
    ppo = ["algorithm.adv_estimator=gae", f"{ROLLOUT}.n=1", "critic.model.path=org/value", "trainer.critic_warmup=10"]
    spec = spec_of(*ppo)
    assert recipe_of(spec).advantage == AdvantageRecipe("gae", whiten=True, gae_lambda=1)
    assert not recipe_of(spec).has_reference
    assert (spec.critic.model.name, spec.critic.value_clip, spec.critic.warmup_steps) == ("org/value", 0.5, 9)
    assert named(*ppo, "critic.optim.weight_decay=0") == {"critic.optim.weight_decay"}


@pytest.mark.parametrize(
    ("arguments", "part", "expected"),
    [
        (["algorithm.norm_adv_by_std_in_grpo=False"], "advantage", AdvantageRecipe("drgrpo")),
        ([f"{ROLLOUT}.n=1"], "advantage", AdvantageRecipe("reinforce")),
        (["algorithm.adv_estimator=reinforce_plus_plus_baseline"], "advantage", AdvantageRecipe("drgrpo", whiten=True)),
        (["algorithm.adv_estimator=rloo"], "kl", KLRecipe(0, "reward")),
        ([f"{ACTOR}.use_kl_loss=True"], "kl", KLRecipe(0.001, "loss", "k3")),
        ([f"{ACTOR}.use_kl_loss=True", f"{ACTOR}.kl_loss_type=k3+"], "kl", KLRecipe(0.001, "loss", "k2")),
        (
            ["algorithm.use_kl_in_reward=True", "algorithm.kl_ctrl.type=adaptive"],
            "kl",
            KLRecipe(0.001, "reward", "k1", 0.1),
        ),
        (
            [f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ACTOR}.clip_ratio_low=null", f"{ACTOR}.clip_ratio=0.1"],
            "loss",
            LossRecipe("gspo", clip_low=0.1, importance_level="none"),
        ),
        (
            [f"{ACTOR}.policy_loss.loss_mode=gspo", "data.train_batch_size=256", f"{CORRECTION}.rollout_is=token"],
            "loss",
            LossRecipe(),
        ),
    ],
)
def test_the_algorithm_is_verls(arguments, part, expected):
    assert vars(recipe_of(spec_of(*arguments)))[part] == expected


def test_verls_rejection_bands_are_of_the_inverse_weight():
    masks = [f"{CORRECTION}.rollout_rs='token_k1,seq_mean_k3'", f"{CORRECTION}.rollout_rs_threshold='0.25_2,0.01'"]
    loss = spec_of(*masks).algorithm.loss
    assert (loss.token_mask.low, loss.token_mask.high) == (0.5, 4)
    assert (loss.sequence_mask.statistic, loss.sequence_mask.high) == ("k3", 0.01)


def test_the_overlong_buffer_keeps_its_start_and_its_slope():
    buffer = [f"+{OVERLONG}={{enable:true,len:200,penalty_factor:1}}", "+reward_model.reward_kwargs.max_resp_len=612"]
    penalty = spec_of(*buffer, "+reward.reward_manager.name=dapo").algorithm.length_penalty
    assert (penalty.buffer_tokens, penalty.factor) == (100, 0.5)
    assert named(*buffer) == {f"{OVERLONG}.enable"}


def test_training_and_evaluation_have_their_own_top_p_and_top_k():
    spec = spec_of(f"{ROLLOUT}.top_p=0.95", f"{ROLLOUT}.val_kwargs={{temperature:1,top_k:20}}")
    assert (spec.rollout.top_p, spec.rollout.top_k) == (0.95, None)
    assert (spec.evaluation.top_p, spec.evaluation.top_k) == (None, 20)


def test_nodes_and_layouts():
    layout = ["trainer.nnodes=4", f"{ACTOR}.fsdp_config.fsdp_size=8", f"{ACTOR}.ulysses_sequence_parallel_size=2"]
    spec = spec_of(*layout, f"{ROLLOUT}.tensor_model_parallel_size=16")
    assert (spec.consumers.replicas, spec.consumers.shards, spec.consumers.parallelism.sequence) == (4, 8, 2)
    assert spec.producers.parallelism.tensor == 8


@pytest.mark.parametrize("key", ["megatron.expert_model_parallel_size", "veomni.expert_parallel_size"])
def test_expert_parallelism_and_adapters_on_experts(key):
    lora = [f"{MODEL}.lora_rank=8", f"{MODEL}.target_parameters=[mlp.experts.down_proj]"]
    spec = spec_of("trainer.nnodes=4", f"{ACTOR}.fsdp_config.fsdp_size=8", f"{ACTOR}.{key}=16", *lora)
    assert (spec.consumers.parallelism.expert, spec.consumers.parallelism.replicate) == (16, 2)
    assert spec.model.lora.target_parameters == ["mlp.experts.down_proj"]


def test_a_mixture_keeps_its_routing_replay():
    assert spec_of(f"{ACTOR}.router_replay.mode=R3").rollout.replay_routing
    assert named(f"{ACTOR}.router_replay.mode=R2") == {f"{ACTOR}.router_replay.mode"}
    assert not named(f"{MODEL}.path=Qwen/Qwen3-30B-A3B")


def test_what_has_no_counterpart_is_named_and_machinery_is_not():
    lacking = {
        "algorithm.adv_estimator": "remax",
        f"{ACTOR}.policy_loss.loss_mode": "geo_mean",
        f"{ACTOR}.optim.optimizer": "Adafactor",
        f"{MODEL}.use_remove_paddin": "True",
        f"{ROLLOUT}.engine_kwargs.vllm.swap_space": "4",
        "data.custom_cls.path": "rows.py",
        "my.api_key": "SECRET",
    }
    machinery = [
        f"{MODEL}.use_remove_padding=True",
        f"{ROLLOUT}.gpu_memory_utilization=0.6",
        "algorithm.use_pf_ppo=False",
    ]
    arguments = [f"{key}={value}" for key, value in lacking.items()]
    assert named(*arguments, *machinery) == lacking.keys()
    assert "SECRET" not in str(import_verl(arguments))


# Jobs between which each setting is heeded.
CONTEXTS = [
    [
        *GRPO,
        *(f"{ACTOR}.{each}" for each in ("use_kl_loss=True", "use_dynamic_bsz=True", "clip_ratio_low=null")),
        *(f"{ACTOR}.optim.lr_scheduler_type=cosine", f"{MODEL}.lora_rank=8", f"{ROLLOUT}.val_kwargs.temperature=1"),
        *(f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml", "data.truncation=left", "data.image_key=images"),
        *(f"{OVERLONG}={{enable:true,len:9,penalty_factor:1}}", "reward_model.reward_manager=dapo"),
        *("algorithm.filter_groups.enable=True", "custom_reward_function.path=kit.py", "trainer.logger=wandb"),
        f"{CORRECTION}={{rollout_is:token,rollout_rs:token_k1,rollout_rs_threshold:3}}",
    ],
    [
        *("algorithm.use_kl_in_reward=True", "algorithm.kl_ctrl.type=adaptive", "critic.model.path=org/value"),
        "reward_model={enable:true,enable_resource_pool:true,nnodes:1}",
    ],
    GRPO,
]


def test_the_vision_tower_is_trained_as_in_verl():
    def trains(*more):
        return RLJob.model_validate(import_verl([*GRPO, *more]).manifest).spec.trains_tower

    images = "data.image_key=images"
    assert trains(images) and not trains()
    assert not trains(images, f"{ACTOR}.freeze_vision_tower=True") and not trains(images, f"{MODEL}.lora_rank=8")


def test_no_known_setting_is_dropped_in_silence():
    def outcome(arguments):
        try:
            return import_verl(arguments)
        except UserError as error:
            return str(error)

    plain = [import_verl(context) for context in CONTEXTS]
    unheeded = []
    for key, default in (VERL.defaults | {key: value for key, (value, _) in VERL.lacking.items()}).items():
        others = [True, False] if isinstance(default, bool) else [0.25, 2, 4, "other"]
        changes = [f"{key}={other}" for other in others if type(other) is type(default) or default in (None, 0, 1)]
        changes = changes or [f"{key}=[other]"]
        if all(outcome([*job, each]) == was for job, was in zip(CONTEXTS, plain, strict=True) for each in changes):
            unheeded.append(key)
    assert not unheeded


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("python3", "'python3' is not an override"),
        ("--multirun", "is not an override"),
        ("data.train_files=[a,b", "data.train_files has a value that Hydra would not take"),
        (f"{ACTOR}.optim.lr=1e-6,1e-5", "would not take for one run"),
        ("data.train_files=", "data.train_files is empty"),
        ("data.train_batch_size=many", "data.train_batch_size is 'many', but should be a whole number"),
        ("trainer.nnodes=0", "trainer.nnodes is 0, but should be 1 or more"),
        ("data.train_files=${data.train_files}", "which has no value here"),
        ("--config-name=mine", "mine.yaml is not found"),
        ("-cn=looping", "looping.yaml includes itself"),
        ("-cn=odd", "defaults should list configs"),
        (f"{CORRECTION}.rollout_rs=token_k1", "has no bounds for token_k1"),
        (f"{ACTOR}.ulysses_sequence_parallel_size=3", "must divide the ranks"),
    ],
)
def test_a_mistake_is_told(folder, argument, message):
    (folder / "looping.yaml").write_text("defaults: [looping]")
    (folder / "odd.yaml").write_text("defaults: [1]")
    with pytest.raises(UserError, match=message):
        import_verl(["-cp=.", *GRPO, argument])


async def test_an_imported_job_plays_with_the_users_data_reward_and_tools(folder, tiny_model):
    row = {"prompt": [{"role": "user", "content": "Q"}], "data_source": "own", "reward_model": {"ground_truth": "7"}}
    for name in ("easy", "hard"):
        (folder / name).mkdir()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / name / "train.parquet")
    (folder / "own").mkdir()
    (folder / "own/ends.py").write_text("def ends(text, end): return text.endswith(end)")
    (folder / "own/math.py").write_text(
        "from ends import ends\n"
        "def judge(data_source, solution_str, ground_truth, extra_info, scale):\n"
        "    return scale * ends(solution_str, ground_truth)"
    )
    spec = spec_of(
        *(f"{MODEL}.path={tiny_model}", "data.train_files=[easy/train.parquet,hard/train.parquet]", "~data.val_files"),
        *("data.max_prompt_length=2000", "data.max_response_length=1000"),
        *("custom_reward_function={path:own/math.py,name:judge}", "+custom_reward_function.reward_kwargs.scale=3"),
        f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml",
    )
    assert spec.data.source_names == ["easy-train", "hard-train"]
    assert spec.code.files.keys() == {"own_math.py", "ends.py", "kit.py"}
    assert len(checked_data(spec).train) == 2
    async with producing(spec, ScriptedEngine(spec, [tool_call("echo", word="ab"), "7"])) as generate:
        (episode,) = (await generate()).episodes
    assert episode.reward == 3 and "[144 characters are left out.]" in episode.messages[2]["content"]


def test_the_command_prints_a_manifest_and_its_notes_apart_and_imports_no_torch(folder):
    arguments = ["import", "verl", "-cp", "config", "--config-name=ppo_trainer.yaml", *GRPO, "+trainer.odd=1"]
    done = Command(folder, *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).finish()
    assert yaml.safe_load(done.stdout) == import_verl(GRPO).manifest
    assert "trainer.odd: not a setting of verl" in done.stderr
    assert "rljob.peers.verl" in done.stderr and "torch" not in done.stderr
