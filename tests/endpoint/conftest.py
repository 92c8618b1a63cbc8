import functools

import pytest

from rljob.producer.endpoint import Endpoint
from support.served import chat_with, serving


@pytest.fixture(scope="session")
def qwen3(tiny_model, tmp_path_factory):
    """Its template drops the reasoning of earlier turns, and prints calls anew."""
    return chat_with("qwen3", tiny_model, tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
async def endpoint():
    endpoint = await Endpoint.start()
    yield endpoint
    await endpoint.close()


@pytest.fixture
def serve(endpoint, qwen3):
    return functools.partial(serving, endpoint, qwen3)
