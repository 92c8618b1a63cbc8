"""Plays one task of a verifiers environment against the endpoint. It runs in verifiers' own virtual environment.

play.py env.toml                 plays the task whose index is `task` in the row on standard input
play.py env.toml --rows COUNT    prints rows for the first tasks, to train on
"""

import argparse
import asyncio
import hashlib
import itertools
import json
import os
import sys
import tomllib

# Any client that keeps verifiers' default, such as a judge's, then fails and sends nothing to its maker's cloud.
os.environ.setdefault("PRIME_INFERENCE_URL", "http://127.0.0.1:9")

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from verifiers.v1.utils.loaders import load_harness


async def with_this_python(runtime, script, env=None, *, activate=True):
    """In place of uv, which would download a harness's packages in the middle of an episode."""
    source = script.encode() if isinstance(script, str) else script
    path = runtime.workdir / f"{hashlib.sha256(source).hexdigest()}.py"
    path.write_bytes(source)
    return [sys.executable, str(path)]


def load(path):
    """The environment, with its one agent on this machine. verifiers' default runtime is in its maker's cloud."""
    with open(path, "rb") as file:
        config = vf.resolve_env_config(tomllib.load(file))
    agents = agent_config_fields(config)
    if len(agents) != 1:
        sys.exit(f"The environment has the agents {', '.join(agents)}, and all would be trained as one.")
    ((name, agent),) = agents.items()
    if agent.client or agent.model:
        sys.exit(f"{name} names a client or a model of its own. Remove them, so that it calls the policy.")
    if agent.runtime.type not in ("subprocess", "docker", "apptainer"):
        if load_harness(config.agent_harnesses()[name]).EXECUTES_CODE:
            sys.exit(f"The harness runs the model's code. Set {name}.runtime.type to docker or apptainer.")
        setattr(config, name, agent.model_copy(update={"runtime": vf.SubprocessConfig()}))
    if "pinference.ai" in config.model_dump_json():
        sys.exit("A judge would call pinference.ai. Give it a base_url and an api_key_var of your own.")
    SubprocessRuntime.prepare_uv_script = with_this_python
    return vf.load_environment(config)


async def play(environment, index):
    task = next(itertools.islice(environment.taskset, index, None), None)
    if task is None:
        sys.exit(f"The taskset has no task {index}.")
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        episode = await environment.run_episode(task, vf.ModelContext(model="policy", client=client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit("; ".join(f"{error.type}: {error.message}" for error in errors))
    if len(episode.traces) != 1:
        sys.exit(f"The episode has {len(episode.traces)} runs of its agent, but can have only one reward.")
    (trace,) = episode.traces
    parts = {name: reward.score for name, reward in trace.rewards.items() if reward}
    print(json.dumps(trace.metrics | parts | {"reward": trace.reward if parts else None}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    environment = load(arguments.config)
    if arguments.rows:
        for task in itertools.islice(environment.taskset, arguments.rows):
            print(json.dumps({"task": task.data.idx, "name": task.data.name}))
    else:
        asyncio.run(play(environment, int(json.load(sys.stdin)["task"])))
