"""What is tested for each model family. The tests take their cases from here, and `docs/models.md` is made from it.

A column names its test, which must be parametrized by that column's `cases()`. tests/test_family_table.py sees to that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

ROWS = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2, Qwen2.5",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 mixtures",
    "qwen3_next": "Qwen3-Next",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 mixtures",
    "gpt_oss": "gpt-oss",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3 1B",
    "gemma3": "Gemma 3",
    "glm4_moe": "GLM-4.5",
    "deepseek_v3": "DeepSeek-V3",
    "olmo3": "OLMo 3",
    "granite": "Granite",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_vl_moe": "Qwen3-VL mixtures",
    "idefics3": "SmolVLM, Idefics3",
    "llava": "LLaVA",
}
"""Each family's name, by the `model_type` of its checkpoints."""

TEMPLATES = {
    "llama": "llama3_1",
    "mistral": "mistral_medium_3_5",
    "mixtral": "mistral_v3",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_instruct_2507",
    "qwen3_next": "qwen3_coder_next",
    "qwen3_5": "qwen3_5_think",
    "qwen3_5_moe": "qwen3_5_think",
    "gpt_oss": "gptoss",
    "gemma2": "gemma",
    "gemma3_text": "gemma3",
    "gemma3": "gemma3",
    "glm4_moe": "glm4moe",
    "deepseek_v3": "deepseekv3_v2",
    "olmo3": "olmo3_instruct",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
}
"""A chat template of each family, by the name of TRL's copy."""

MIXTURES = ["mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss", "glm4_moe", "deepseek_v3", "qwen3_vl_moe"]
WITH_TOWERS = ["qwen3_5", "qwen3_5_moe", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3", "llava"]


@dataclass(frozen=True)
class Column:
    """One thing that a family may do, and the families for which a test shows it."""

    title: str
    shows: str  # what its test asserts
    test: str = ""  # as `file::function`, from the tests' folder
    tested: Sequence[str] = ()  # nightly, but for those of the next two
    quick: Sequence[str] = ()  # in `make test`
    slow: Sequence[str] = ()  # in `make test-slow`
    lacking: Mapping[str, str] = field(default_factory=dict)  # for each family that cannot, the reason
    applies_to: Sequence[str] = tuple(ROWS)

    def cases(self):
        """The families, for `pytest.mark.parametrize`."""
        import pytest

        marks = dict.fromkeys(self.slow, pytest.mark.slow) | dict.fromkeys(self.quick, ())
        return [pytest.param(family, marks=marks.get(family, pytest.mark.nightly)) for family in self.tested]


ONE_RANK = Column(
    "One rank",
    "A step on packed episodes that share their prompts has the gradients of transformers' own model on plain rows, "
    "within 1e-4. The export loads in transformers, with the source's architecture and tensor names",
    "consumer/test_families.py::test_one_rank",
    tested=list(ROWS),
    slow=["glm4_moe", "gemma3_text"],
)
FSDP = Column(
    "FSDP",
    "The same, sharded over 3 ranks",
    "consumer/test_families.py::test_fsdp",
    tested=list(ROWS),
    slow=["glm4_moe"],
)
TENSOR = Column(
    "Tensor",
    "The same with `tensor: 2`",
    "consumer/test_families.py::test_tensor_parallelism",
    tested=list(ROWS),
    quick=["gpt_oss", "olmo3"],
    slow=["qwen3_next", "deepseek_v3"],
)
PIPELINE = Column(
    "Pipeline",
    "The same with `pipeline: 2`",
    "consumer/test_families.py::test_pipeline_parallelism",
    tested=list(ROWS),
    quick=["granite"],
)
SEQUENCE = Column(
    "Sequence",
    "The same with `sequence: 2`",
    "consumer/test_families.py::test_sequence_parallelism",
    tested=list(ROWS),
    slow=["deepseek_v3"],
)
COMBINED = Column(
    "All three",
    "The same with those three at once, on 8 ranks",
    "consumer/test_families.py::test_all_three_at_once",
    tested=[
        "qwen3_next",
        "qwen3_5",
        "qwen3_5_moe",
        "gpt_oss",
        "gemma3_text",
        "gemma3",
        "glm4_moe",
        "deepseek_v3",
        "olmo3",
    ],
)
EXPERT = Column(
    "Expert",
    "The same with `expert: 2` and `sequence: 2`, on 2 ranks",
    "consumer/test_experts.py::test_each_family",
    tested=MIXTURES,
    applies_to=MIXTURES,
)
IMAGES = Column(
    "Images",
    "The gradients are those of transformers' whole model, with [images](vision.md) in prompts and in later turns",
    "consumer/test_image_families.py::test_a_frozen_tower",
    tested=WITH_TOWERS,
    quick=["gemma3"],
    applies_to=WITH_TOWERS,
)
ENGINE = Column(
    "transformers engine",
    "After each weight update, the engine's log-probabilities are the trainer's within 1e-3",
    "engines/test_families.py::test_the_engine_agrees_with_the_trainer",
    tested=list(ROWS),
    slow=["gpt_oss", "deepseek_v3"],
)
VLLM = Column(
    "vLLM on a CPU",
    "The same for vLLM's CPU build. It runs delta nets only in bfloat16, where the bound is 0.2",
    "engines/test_vllm_families.py::test_vllm_agrees_with_the_trainer",
    tested=["gemma3_text", "olmo3", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_5", "qwen3_5_moe"],
)
TOOL_CALLS = Column(
    "Tool calls",
    "Calls are read from replies in the [format](agents.md#formats-of-calls) of a chat template of the family, or in "
    "the plain one where that template writes none",
    "agents/test_templates.py::test_each_familys_calls_are_read",
    tested=list(TEMPLATES),
    quick=list(TEMPLATES),
)

COLUMNS = {name: column for name, column in globals().items() if isinstance(column, Column)}
