"""verl's rewards and tools, as `spec.rewards` and `spec.agent`."""

from pathlib import Path
from typing import Any

from rljob.errors import UserError
from rljob.peers.code import Modules
from rljob.peers.settings import Fields, Settings, local_path, read_mapping
from rljob.peers.verl_settings import ROLLOUT

DEFAULT_REWARD = "rljob.rewards.data_source:compute_score"

_TURNS = f"{ROLLOUT}.multi_turn"
_TOOL_CONFIG = f"{_TURNS}.tool_config_path"
_CUT_SIDES = {"left": "right", "middle": "middle", "right": "left"}  # verl names the part that is kept


def reward_of(settings: Settings, modules: Modules) -> Fields:
    """The one reward that verl would use: the user's function, or else the reward model, or else its default."""
    manager = settings.text("reward_model.reward_manager")
    if manager not in ("naive", "prime", "dapo"):
        settings.note("reward_model.reward_manager", f"{manager} has no counterpart. Each episode is scored alone.")
    args = settings.section("custom_reward_function.reward_kwargs")
    has_model = settings.flag("reward_model.enable")
    if path := settings.text("custom_reward_function.path"):
        if has_model:
            settings.note("reward_model.enable", "no model is served for the function. Serve it yourself, and call it.")
        function = f"{_reward_module(settings, path, modules)}:{settings.text('custom_reward_function.name')}"
        return {"type": "python", "function": function, "args": args or None}
    if has_model:
        return _reward_model(settings)
    settings.note(
        "The default reward",
        "it reads and scores answers as verl's does. It compares those of maths sets other than GSM8K by value, and "
        "not by spelling, and refuses sets of programs. See docs/rewards.md.",
    )
    return {"type": "python", "function": DEFAULT_REWARD}


def agent_of(settings: Settings, modules: Modules, max_new_tokens: int) -> Fields | None:
    loop = settings.text(f"{ROLLOUT}.agent.default_agent_loop")
    if loop not in ("single_turn_agent", "tool_agent"):
        settings.note(f"{ROLLOUT}.agent.default_agent_loop", f"{loop} has no counterpart. Write an agent.environment.")
    path = settings.text(_TOOL_CONFIG)
    if not path:
        return None
    if loop == "single_turn_agent" and not settings.flag(f"{_TURNS}.enable"):
        settings.note(f"{_TURNS}.enable", "it is off, but the job has the tools. Remove agent if you want none.")
    file = Path(local_path(path))
    if not file.is_file():
        settings.note(_TOOL_CONFIG, f"{file} is not here, so the job has no tools. Import again where it is.")
        return None
    output = {
        "maxOutputCharacters": settings.size(f"{_TURNS}.max_tool_response_length"),
        "truncation": settings.choice(f"{_TURNS}.tool_response_truncate_side", _CUT_SIDES, "middle"),
    }
    tools = [_tool(settings, entry, modules) for entry in read_mapping(file).get("tools") or []]
    if not any(tools):
        return None
    replies = settings.count(f"{_TURNS}.max_assistant_turns") or max_new_tokens
    observations = settings.count(f"{_TURNS}.max_user_turns") or max_new_tokens
    return {
        "tools": [tool | output for tool in tools if tool],
        "maxTurns": min(replies, observations + 1),
        "maxResponseTokens": max_new_tokens,
        "maxCallsPerTurn": settings.size(f"{_TURNS}.max_parallel_calls"),
    }


def _reward_module(settings: Settings, path: str, modules: Modules) -> str:
    if path.startswith("pkg://"):
        module = path.removeprefix("pkg://").replace("/", ".")
        modules.add_module(module)
        return module
    file = Path(local_path(path.removeprefix("file://")))
    if file.is_file():
        return modules.add_file(file)
    settings.note("custom_reward_function.path", f"{file} is not here. Put {file.name} beside the manifest.")
    return file.stem


def _reward_model(settings: Settings) -> Fields:
    has_pods = settings.flag("reward_model.enable_resource_pool")
    pods = {"replicas": settings.count("reward_model.nnodes"), "gpus": settings.count("reward_model.n_gpus_per_node")}
    longest = settings.count("reward_model.max_length")
    return {
        "type": "model",
        "model": {
            "name": local_path(settings.text("reward_model.model.path"), may_be_on_hub=True),
            "trustRemoteCode": settings.flag("reward_model.model.trust_remote_code") or None,
            "configOverrides": settings.section("reward_model.model.override_config") or None,
        },
        "role": pods if has_pods else None,
        "args": {"maxTokens": longest} if longest else None,
    }


def _tool(settings: Settings, entry: Any, modules: Modules) -> Fields | None:
    """One entry of verl's file of tools."""
    if not isinstance(entry, dict) or "." not in str(entry.get("class_name")):
        raise UserError(f"{_TOOL_CONFIG}: each of the file's tools needs a class_name, as in my_tools.Search.")
    module, _, name = entry["class_name"].rpartition(".")
    if "mcp" in entry:
        settings.note(_TOOL_CONFIG, f"{name} is left out. Name its MCP server in agent.tools[].mcp.")
        return None
    modules.add_module(module)
    if module.startswith("verl."):
        settings.note(_TOOL_CONFIG, f"{name} is a class of verl's, which must be installed where the job runs.")
    args = {"config": entry.get("config") or {}, "tool_schema": entry.get("tool_schema")}
    return {"function": f"{module}:{name}", "args": args}
