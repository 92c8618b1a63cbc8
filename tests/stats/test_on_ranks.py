"""A user's loss records stats on real ranks."""

import numpy as np
import pytest

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK
from rljob.stats.catalogue import look_up
from support.ranks import install_code, make_groups, merged, run, train
from support.tiny import make_spec

LOSS = """
import torch.distributed as dist
from rljob import stats

def loss(tokens):
    stats.denominator("likely", tokens.engine_logprobs > -5.6)
    stats.tensor("engine", tokens.engine_logprobs, "likely", ["avg", "sum", "min", "max"])
    stats.denominator("never", tokens.engine_logprobs > 0)
    stats.tensor("empty", tokens.logprobs, "never")
    stats.scalar(f"rank{dist.get_rank()}", 1)
    return -tokens.advantages * tokens.logprobs
"""


@pytest.mark.parametrize(
    ("split", "reporting"),
    [({"tensor": 2}, [0, 2]), ({"pipeline": 2, "sequence": 2}, [2])],
    ids=["data and tensor", "pipeline and sequence"],
)
def test_merged_ranks_equal_the_data_counted_once(tiny_model, split, reporting):
    spec = make_spec(
        tiny_model,
        algorithm={"name": "ppo", "loss": {"function": "counting:loss"}},
        code={"files": {"counting.py": LOSS}},
        training={"activationCheckpointing": True, "maxTokensPerMicrobatch": 32, "updatesPerStep": 2},
        consumers={"replicas": 4, "parallelism": split},
    )
    groups = make_groups()
    _, results = run(spec, (install_code,), (train, groups))
    values = merged(results)

    sampled = np.concatenate(
        [episode.column(ENGINE_LOGPROBS)[episode.column(LOSS_MASK)] for group in groups for episode in group.episodes]
    )
    likely = sampled[sampled > np.float32(-5.6)].astype(np.float64)
    expected = {"avg": likely.mean(), "sum": likely.sum(), "min": likely.min(), "max": likely.max()}
    expected = {f"user/engine/{end}": value for end, value in expected.items()}
    expected |= {"user/likely/count": len(likely), "user/never/count": 0}
    expected |= {f"user/rank{rank}/avg": 1 for rank in reporting}
    assert {key: values[key] for key in values if key.startswith("user/")} == pytest.approx(expected, rel=1e-12)
    assert values["tokens/trained"] == len(sampled)
    assert [key for key in values if not look_up(key)] == []
