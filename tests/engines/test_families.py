"""For each family of docs/models.md, the transformers engine samples from the model that the trainer has."""

import pytest
import torch

from rljob.producer.engines import start_engine
from support.family_table import ENGINE
from support.tiny import make_spec, write_family
from support.weight_versions import gaps_to_trainer


@pytest.mark.parametrize("family", ENGINE.cases())
async def test_the_engine_agrees_with_the_trainer(family, tmp_path):
    folder = write_family(tmp_path, family)
    engine = await start_engine(make_spec(folder, rollout={"engine": "transformers"}), torch.device("cpu"))
    try:
        assert max(await gaps_to_trainer(engine, folder)) < 1e-3
    finally:
        await engine.close()
