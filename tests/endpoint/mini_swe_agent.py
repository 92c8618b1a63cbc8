"""mini-swe-agent as a command, with its own loop, model class and shell. Its prompts are short, for a tiny context."""

import json
import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

prompts = {"system_template": "You have a shell.", "instance_template": "{{task}}"}
agent = DefaultAgent(LitellmModel(model_name="openai/policy"), LocalEnvironment(), step_limit=4, **prompts)
agent.run(json.dumps(json.load(sys.stdin)))
responses = [message["extra"]["response"] for message in agent.messages if "response" in message.get("extra", {})]
counts = [response["usage"]["completion_tokens"] for response in responses]
print(json.dumps({"reward": counts[0] / 10 + sum(counts) / 1000, "sampled": sum(counts), "calls": len(counts)}))
