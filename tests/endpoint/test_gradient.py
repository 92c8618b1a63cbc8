"""An outside agent's tree trains as its calls would, each as a plain row."""

import asyncio

import aiohttp
import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rljob.consumer.trainer import Trainer
from rljob.core.episode import Episode, Group, Prompt, SamplingParams, paths, shared_length
from rljob.models.chat import Chat
from rljob.producer.engines import start_engine
from rljob.producer.session import GroupContext, Session
from rljob.stats.summary import Stats
from support import ranks
from support.episodes import train_here
from support.served import Served
from support.tiny import make_spec

CPU = torch.device("cpu")
TEMPERATURE = 0.7
REWARDS = (1.0, 0.0)


class RecordingEngine:
    def __init__(self, engine):
        self.engine = engine
        self.calls = []

    async def generate(self, request):
        completion = await self.engine.generate(request)
        self.calls.append((request, completion.tokens))
        return completion


async def agent(served):
    """Two turns, two sub-agents at once, a summary, and two more turns from the summary and the last reply."""

    async def ask(messages, text):
        messages = [*messages, {"role": "user", "content": text}]
        _, body = await served.post("chat/completions", {"model": "any", "messages": messages})
        return [*messages, body["choices"][0]["message"]]

    main = await ask(await ask([], "Plan"), "Go on")
    helper = [{"role": "system", "content": "You help."}]
    found = await asyncio.gather(ask(helper, "Part A"), ask(helper, "Part B"))
    main = await ask(main, f"Summarise {found[0][-1]['content']}")
    compacted = [{"role": "user", "content": f"Plan so far: {main[-1]['content']}"}, main[3]]
    await ask(await ask(compacted, "Finish"), "Sure?")


def plain_gradient(folder, episodes):
    """REINFORCE with the group's mean as its baseline, averaged over tokens: one forward pass for each call."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    total = sum(len(tokens) for calls in episodes for _, tokens in calls)
    for reward, calls in zip(REWARDS, episodes, strict=True):
        for request, tokens in calls:
            logits = model(torch.tensor([[*request.tokens, *tokens]])).logits[0, len(request.tokens) - 1 : -1]
            logprobs = (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens]
            (-(reward - np.mean(REWARDS)) * logprobs.sum() / total).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, total


@pytest.mark.slow
async def test_a_sub_agent_and_a_compacted_history_have_the_gradient_of_plain_rows(
    endpoint, tiny_model, tmp_path, monkeypatch
):
    spec = make_spec(
        tiny_model,
        algorithm={"advantage": {"type": "drgrpo"}, "loss": {"normalization": "token"}},
        rollout={"samplesPerPrompt": 2, "temperature": TEMPERATURE, "engine": "transformers"},
        training={"promptsPerStep": 1, "optimizer": {"maxGradNorm": 1e9}},
    )
    engine = await start_engine(spec, CPU)
    chat = Chat(spec.model)
    played = []
    for index in range(len(REWARDS)):
        recording = RecordingEngine(engine)
        session = Session(GroupContext(recording, chat, SamplingParams(8, TEMPERATURE), 0, 1000), index, Stats())
        async with aiohttp.ClientSession() as http, endpoint.episode(session, max_calls=7) as episode:
            played.append(Served(episode, session, recording, http))
            await agent(played[-1])
        assert played[-1].parents() == [None, 0, None, None, 1, None, 5]
    await engine.close()
    first, second = (each.session.opening() for each in played)
    prompt = first[: shared_length(first, second)]
    episodes = [
        Episode(each.session.nodes(len(prompt)), each.episode.stop_reason, reward=reward)
        for each, reward in zip(played, REWARDS, strict=True)
    ]
    assert [len(paths(episode.nodes)) for episode in episodes] == [4, 4]
    group = Group(Prompt("train", 0, [], None, {}), np.array(prompt, np.int32), episodes)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        trainer = Trainer(spec, CPU)
        stats = (await train_here(trainer, [group], 1, 1)).flatten()
        assert trainer.packed
        ranks.save(trainer, str(tmp_path))
    finally:
        dist.destroy_process_group()
    expected, tokens = plain_gradient(tiny_model, [each.engine.calls for each in played])
    assert (stats["tokens/trained"], stats["logprob_gap/max"] < 1e-3) == (tokens, True)
    momenta = ranks.saved_tensors(tmp_path, suffix="/exp_avg")
    ranks.assert_close({name: 10 * momentum for name, momentum in momenta.items()}, expected)
