"""Mixtures under expert parallelism, and with experts that FSDP cuts along other dimensions than the first."""

import pytest

from consumer.test_gradients import check
from support.ranks import layout


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3_moe", {"data": 2, "expert": 2}),
        ("qwen3_moe", {"data": 3}),
        ("mixtral", {"data": 2, "tensor": 2, "expert": 2}),
    ],
    ids=str,
)
def test_gradients(model, tmp_path, family, split):
    check(model(family), tmp_path, consumers=layout(**split), training={"activationCheckpointing": True})
