"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from anthropic.types import ThinkingBlockParam, ToolChoiceAutoParam, ToolParam, ToolUseBlockParam

from rljob.core.episode import CUT_OFF, Message, StopReason
from rljob.models.tool_calls import Schema
from rljob.producer.endpoint import api
from rljob.producer.endpoint.api import Answer, Api, Json, ModelCall, Refusal

_SAMPLING = {"temperature", "top_p", "top_k", "thinking"}  # the job's settings override these
_BOOKKEEPING = {"metadata", "cache_control", "service_tier", "speed", "inference_geo"}  # these never change a reply
_READ = {"model", "messages", "system", "tools", "tool_choice", "max_tokens", "stop_sequences", "output_config"}
_ACCEPTED = _READ | _SAMPLING | _BOOKKEEPING
_FIXED: dict[str, tuple[Any, ...]] = {
    "stream": (False, True),
    "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
}
_BILLING_LINE = "x-anthropic-billing-header"  # a system block of Claude Code's, which differs in each request
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class AnthropicMessages(Api):
    """`POST /v1/messages`, and its `count_tokens`."""

    def read(self, body: Json) -> ModelCall:
        api.check_parameters(body, _ACCEPTED, _FIXED)
        api.check_parameters(api.without_nulls(body.get("output_config", {}), "output_config"), {"effort"}, {})
        blocks = api.texts_of(body.get("system", []), "system")
        system = "\n".join(text for text in blocks if not text.startswith(_BILLING_LINE))
        _, messages = self._history(body.get("messages"), "messages", system)
        if messages and messages[-1]["role"] == "assistant":
            raise Refusal(
                "This model does not support assistant message prefill. The conversation must end with a user message."
            )
        return ModelCall(
            api.checked(str, body.get("model"), "model"),
            messages,
            self._tools(body.get("tools", [])),
            api.checked(int | None, body.get("max_tokens"), "max_tokens"),
            api.checked(tuple[str, ...], body.get("stop_sequences", ()), "stop_sequences"),
            _max_tool_calls(api.without_nulls(body.get("tool_choice", {"type": "auto"}), "tool_choice")),
            bool(body.get("stream")),
        )

    def response(self, call: ModelCall, answer: Answer) -> Json:
        content: list[Json] = []
        if answer.reasoning:
            content.append({"type": "thinking", "thinking": answer.reasoning, "signature": answer.id})
        if answer.has_text:
            content.append({"type": "text", "text": answer.text})
        for id, each in answer.tool_calls.items():
            content.append({"type": "tool_use", "id": id, "name": each.name, "input": each.arguments})
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": call.model,
            "content": content,
            "stop_reason": _stop_reason(answer),
            "stop_sequence": None if answer.tool_calls else answer.stop_text,
            "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
        }

    def events(self, call: ModelCall, answer: Answer) -> Iterator[str]:
        message = self.response(call, answer)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = (
            message | dict.fromkeys(ending) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
        )
        yield api.event({"type": "message_start", "message": begun})
        for index, block in enumerate(message["content"]):
            empty, deltas = _deltas(block)
            yield api.event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield api.event({"type": "content_block_delta", "index": index, "delta": delta})
            yield api.event({"type": "content_block_stop", "index": index})
        yield api.event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        yield api.event({"type": "message_stop"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    @staticmethod
    def context_full(length: int, limit: int) -> Refusal:
        return Refusal(f"prompt is too long: {length} tokens > {limit} maximum")

    def _item(self, item: Json, where: str) -> list[Message]:
        role = item.get("role")
        if role not in ("user", "assistant", "system"):
            raise Refusal(f"the role {api.shown(role)} is not supported.", where)
        where = f"{where}.content"
        content = item.get("content")
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        api.require_list(content, where, api.MAX_MESSAGES)
        blocks = [api.without_nulls(block, where) for block in content or ()]
        if role == "assistant":
            return [_turn(blocks, where)]
        if role == "system":
            return [{"role": role, "content": api.text_of(blocks, where)}]
        results = [_result(block, where) for block in blocks if block.get("type") == "tool_result"]
        others = [block for block in blocks if block.get("type") != "tool_result"]
        if results and not others:
            return results
        return [*results, {"role": role} | api.content_of(others, where)]

    def _tool(self, tool: Json, where: str) -> Schema:
        if tool.get("type", "custom") != "custom":
            raise Refusal(f"the type {api.shown(tool['type'])} is not supported. Give an input_schema.", where)
        return api.tool_schema(api.checked(ToolParam, tool, where), tool["input_schema"], where)


def _max_tool_calls(choice: Json) -> int | None:
    if choice.get("type") == "none":
        return 0
    if choice.get("type") != "auto":
        raise Refusal(f'{api.shown(choice)} is not supported. Set its type to "auto" or "none".', "tool_choice")
    return 1 if api.checked(ToolChoiceAutoParam, choice, "tool_choice").get("disable_parallel_tool_use") else None


def _turn(blocks: list[Json], where: str) -> Message:
    thoughts = []
    calls = []
    others = []
    for block in blocks:
        if block.get("type") == "thinking":
            thoughts.append(api.checked(ThinkingBlockParam, {"signature": ""} | block, where)["thinking"])
        elif block.get("type") == "tool_use":
            use = api.checked(ToolUseBlockParam, block, where)
            calls.append(api.call_entry(use["id"], use["name"], use["input"], where))
        else:
            others.append(block)
    return api.assistant_message(api.text_of(others, where), "\n".join(thoughts), calls)


def _result(block: Json, where: str) -> Message:
    result = api.result_message(block.get("tool_use_id"), block.get("content", ""), where)
    if block.get("is_error") and not result["content"].startswith("Error"):  # chat templates have no flag for it
        result["content"] = f"Error: {result['content']}"
        if api.PARTS in result:
            result[api.PARTS].insert(0, "Error: ")
    return result


def _stop_reason(answer: Answer) -> str:
    if answer.stop_reason is StopReason.MAX_EPISODE_TOKENS:
        return "model_context_window_exceeded"
    if answer.stop_reason in CUT_OFF:
        return "max_tokens"
    if answer.tool_calls:
        return "tool_use"
    return "stop_sequence" if answer.stop_text else "end_turn"


def _deltas(block: Json) -> tuple[Json, list[Json]]:
    """A block's fields as a stream opens it, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
    return {"thinking": "", "signature": ""}, [thinking, {"type": "signature_delta", "signature": block["signature"]}]
