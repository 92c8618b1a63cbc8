"""OpenAI's Chat Completions API, and what its Responses API shares with it."""

import json
from collections.abc import Iterator
from typing import Any

from openai.types.chat import ChatCompletionMessageFunctionToolCallParam
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.shared_params import FunctionDefinition

from rljob.core.episode import CUT_OFF, Message
from rljob.models.tool_calls import Schema
from rljob.producer.endpoint import api
from rljob.producer.endpoint.api import Answer, Api, Json, ModelCall, Refusal

# The job's sampling settings override these. The last three are what vLLM's clients add.
SAMPLING = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty"}
SAMPLING |= {"top_k", "min_p", "repetition_penalty"}
# These concern the provider's storage, caches and billing, and never change a reply.
BOOKKEEPING = {"metadata", "user", "safety_identifier", "store", "service_tier"}
BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}

_READ = {"model", "max_tokens", "max_completion_tokens", "stop", "parallel_tool_calls", "stream_options"}
_ACCEPTED = _READ | SAMPLING | BOOKKEEPING | {"messages", "tools", "reasoning_effort", "verbosity", "prediction"}
_FIXED: dict[str, tuple[Any, ...]] = {
    "stream": (False, True),
    "tool_choice": ("auto", "none"),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
}


class OpenAiApi(Api):
    """What OpenAI's two APIs have in common."""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}

    @staticmethod
    def context_full(length: int, limit: int) -> Refusal:
        return Refusal(
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in {length} "
            "tokens. Please reduce the length of the messages.",
            code="context_length_exceeded",
        )

    @staticmethod
    def _max_tool_calls(body: Json, parameters: Json) -> int | None:
        if body.get("tool_choice") == "none":
            return 0
        return None if parameters.get("parallel_tool_calls", True) else 1

    @staticmethod
    def _require_function(tool: Json, where: str) -> None:
        if tool.get("type") != "function":
            raise Refusal(f"the type {api.shown(tool.get('type'))} is not supported. Use a function.", where)

    @staticmethod
    def _spoken(item: Json, where: str) -> Message:
        """A message that is not the model's or a tool's."""
        role = item.get("role")
        if role not in ("system", "developer", "user"):
            raise Refusal(f"the role {api.shown(role)} is not supported.", where)
        named = {"name": api.checked(str, item["name"], f"{where}.name")} if "name" in item else {}
        if role == "user":
            return {"role": role} | api.content_of(item.get("content"), f"{where}.content") | named
        return {"role": "system", "content": api.text_of(item.get("content"), f"{where}.content")} | named


class ChatCompletions(OpenAiApi):
    """`POST /v1/chat/completions`."""

    def read(self, body: Json) -> ModelCall:
        api.check_parameters(body, _ACCEPTED, _FIXED)
        own = {name: body[name] for name in _READ & body.keys()}
        parameters = api.checked(CompletionCreateParamsBase, own | {"messages": []})
        limits = [parameters[name] for name in ("max_tokens", "max_completion_tokens") if name in parameters]
        stop = parameters.get("stop") or ()
        return ModelCall(
            parameters["model"],
            self._history(body.get("messages"), "messages")[1],
            self._tools(body.get("tools", [])),
            min(limits, default=None),
            (stop,) if isinstance(stop, str) else tuple(stop),
            self._max_tool_calls(body, parameters),
            bool(body.get("stream")),
            parameters,
        )

    def response(self, call: ModelCall, answer: Answer) -> Json:
        choice = {"index": 0, "message": _message(answer), "finish_reason": _finish_reason(answer), "logprobs": None}
        return _frame(call, answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, call: ModelCall, answer: Answer) -> Iterator[str]:
        frame = _frame(call, answer, "chat.completion.chunk")
        delta = _message(answer)
        for index, tool_call in enumerate(delta.get("tool_calls", ())):
            tool_call["index"] = index
        yield api.event(frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        yield api.event(frame | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]})
        if call.parameters.get("stream_options", {}).get("include_usage"):
            yield api.event(frame | {"choices": [], "usage": _usage(answer)})
        yield "data: [DONE]\n\n"

    def _item(self, item: Json, where: str) -> list[Message]:
        if item.get("role") == "tool":
            return [api.result_message(item.get("tool_call_id"), item.get("content", ""), where)]
        if item.get("role") != "assistant":
            return [self._spoken(item, where)]
        for name in {"function_call", "audio"} & item.keys():
            raise Refusal("it is not supported. Send text and tool_calls.", f"{where}.{name}")
        listed = api.checked(list[ChatCompletionMessageFunctionToolCallParam], item.get("tool_calls", []), where)
        calls = [api.call_entry(each["id"], **each["function"], where=where) for each in listed]
        thought = api.checked(str, item.get("reasoning_content") or item.get("reasoning", ""), f"{where}.reasoning")
        return [api.assistant_message(api.text_of(item.get("content", ""), f"{where}.content"), thought, calls)]

    def _tool(self, tool: Json, where: str) -> Schema:
        self._require_function(tool, where)
        where = f"{where}.function"
        function = api.checked(FunctionDefinition, api.without_nulls(tool.get("function"), where), where)
        return api.tool_schema(function, function.get("parameters"), where)


def _frame(call: ModelCall, answer: Answer, kind: str) -> Json:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": answer.created, "model": call.model}


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text if answer.has_text else None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = [
            {
                "id": id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for id, call in answer.tool_calls.items()
        ]
    return message


def _finish_reason(answer: Answer) -> str:
    if answer.stop_reason in CUT_OFF:
        return "length"
    return "tool_calls" if answer.tool_calls else "stop"


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.input_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
