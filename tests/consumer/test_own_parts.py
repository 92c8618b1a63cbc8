"""A user's own advantage and loss, from the manifest to the gradient."""

from support.ranks import assert_close, install_code, make_groups, run, save, saved_tensors, train
from support.tiny import make_spec

PARTS = """
def centered(rewards, lengths):
    return rewards - rewards.mean()

def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs
"""


def test_they_can_restate_a_preset(model, tmp_path):
    own = {"advantage": {"function": "own_parts:centered"}, "loss": {"function": "own_parts:reinforce"}}
    for name, parts in (("own", own), ("preset", {})):
        spec = make_spec(model("llama"), algorithm={"name": "drgrpo"} | parts, code={"files": {"own_parts.py": PARTS}})
        run(spec, (install_code,), (train, make_groups()), (save, tmp_path / name))
    assert_close(*(saved_tensors(tmp_path / name, suffix="/exp_avg") for name in ("own", "preset")))
