"""The start-up check sees a wrong backward pass, and leaves nothing behind."""

import pytest

from support.ranks import check_again, layout, run, start_with_a_wrong_backward, with_model
from support.tiny import make_spec


@pytest.mark.parametrize(
    ("split", "fields"),
    [
        ({}, {"lora": {"rank": 2}}),
        ({"data": 2}, {"dtype": "bfloat16"}),
        ({"sequence": 2}, {}),
        ({"tensor": 2, "pipeline": 2}, {}),
    ],
    ids=str,
)
def test_right_outputs_with_wrong_gradients_fall_back_and_say_so(model, split, fields):
    spec = with_model(make_spec(model("llama"), consumers=layout(**split)), **fields)
    (ranks,) = run(spec, (start_with_a_wrong_backward,))
    assert all(rank == ranks[0] for rank in ranks)
    packed, (notice,) = ranks[0]
    assert not packed and "plain rows" in notice and "its gradients there differ" in notice


@pytest.mark.parametrize(("split", "dtype"), [({}, "float32"), ({"data": 2}, "bfloat16")], ids=str)
def test_a_sound_model_passes_and_is_left_as_it_was(model, split, dtype):
    spec = make_spec(model("qwen3_moe"), consumers=layout(**split), algorithm={"name": "ppo"})
    (ranks,) = run(with_model(spec, dtype=dtype), (check_again,))
    assert all(rank == ([None, None, None], []) for rank in ranks)
