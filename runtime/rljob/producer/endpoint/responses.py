"""OpenAI's Responses API. Responses are stored for as long as their episode lasts."""

import json
from collections.abc import Iterator
from typing import Any

from openai.types.responses import FunctionToolParam, ResponseFunctionToolCallParam

from rljob.core.episode import CUT_OFF, Message
from rljob.models.tool_calls import Schema
from rljob.producer.endpoint import api
from rljob.producer.endpoint.api import Answer, Json, ModelCall, Refusal
from rljob.producer.endpoint.chat_completions import BOOKKEEPING, SAMPLING, OpenAiApi

# The library's type for a whole request takes seconds to build, for the sake of hosted tools that we refuse.
_READ = {
    "model": str,
    "instructions": str,
    "previous_response_id": str,
    "max_output_tokens": int,
    "parallel_tool_calls": bool,
    "include": list[str],
    "text": Json,
}
_ACCEPTED = _READ.keys() | SAMPLING | BOOKKEEPING | {"input", "tools", "reasoning", "stream_options"}
_FIXED: dict[str, tuple[Any, ...]] = {
    "stream": (False, True),
    "tool_choice": ("auto", "none"),
    "background": (False,),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}


class Responses(OpenAiApi):
    """`POST /v1/responses`."""

    def __init__(self) -> None:
        super().__init__()
        self._responses: dict[str, list[Any]] = {}  # by id: the items of its input and of its output
        self._outputs: dict[str, Json] = {}  # each item by its id

    def read(self, body: Json) -> ModelCall:
        api.check_parameters(body, _ACCEPTED, _FIXED)
        parameters = {name: api.checked(kind, body[name], name) for name, kind in _READ.items() if name in body}
        text = api.without_nulls(parameters.get("text", {}), "text")
        api.check_parameters(text, {"verbosity"}, {"format": ({"type": "text"},)})
        if "message.output_text.logprobs" in parameters.get("include", ()):
            raise Refusal("log-probabilities are not supported. Leave them out.", "include")
        items = body.get("input", [])
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        api.require_list(items, "input", api.MAX_MESSAGES)
        previous = parameters.get("previous_response_id")
        if previous:
            if previous not in self._responses:
                message = f"Previous response with id {api.shown(previous)} not found."
                raise Refusal(message, "previous_response_id", code="previous_response_not_found")
            items = self._responses[previous] + items
        items, messages = self._history(items, "input", parameters.get("instructions", ""))
        return ModelCall(
            parameters.get("model", "policy"),
            messages,
            self._tools(body.get("tools", [])),
            parameters.get("max_output_tokens"),
            max_tool_calls=self._max_tool_calls(body, parameters),
            stream=bool(body.get("stream")),
            parameters=parameters | {"input": items, "tools": self._last_tools[0]},
        )

    def response(self, call: ModelCall, answer: Answer) -> Json:
        is_cut_off = answer.stop_reason in CUT_OFF
        status = "incomplete" if is_cut_off else "completed"
        output = _output(answer, status)
        self._responses[f"resp_{answer.id}"] = call.parameters["input"] + output
        self._outputs |= {item["id"]: item for item in output}
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": answer.created,
            "model": call.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": output,
            "instructions": call.parameters.get("instructions"),
            "previous_response_id": call.parameters.get("previous_response_id"),
            "max_output_tokens": call.max_tokens,
            "parallel_tool_calls": call.parameters.get("parallel_tool_calls", True),
            "tool_choice": "none" if call.max_tool_calls == 0 else "auto",
            "tools": call.parameters["tools"],
            "usage": {
                "input_tokens": answer.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.output_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.input_tokens + answer.output_tokens,
            },
        }

    def events(self, call: ModelCall, answer: Answer) -> Iterator[str]:
        response = self.response(call, answer)
        begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, fields) in enumerate(events):
            yield api.event({"type": f"response.{kind}", "sequence_number": number} | fields)

    def error_event(self, refusal: Refusal) -> str:
        error = self.error(refusal)
        return api.event(error | error["error"] | {"type": "error", "sequence_number": 0})

    def _item(self, item: Json, where: str) -> list[Message]:
        match item.get("type", "message" if "role" in item else "item_reference"):
            case "message" if item.get("role") == "assistant":
                return [api.assistant_message(api.text_of(item.get("content"), f"{where}.content"))]
            case "message":
                return [self._spoken(item, where)]
            case "reasoning":
                thought = api.text_of(item.get("content") or item.get("summary", []), where)
                return [api.assistant_message("", thought)] if thought.strip() else []
            case "function_call":
                call = api.checked(ResponseFunctionToolCallParam, item, where)
                entry = api.call_entry(call["call_id"], call["name"], call["arguments"], where)
                return [api.assistant_message("", calls=[entry])]
            case "function_call_output":
                return [api.result_message(item.get("call_id"), item.get("output"), where)]
            case "item_reference":
                id = api.checked(str, item.get("id"), f"{where}.id")
                if id not in self._outputs:
                    raise Refusal(f"Item with id {api.shown(id)} not found.", where, 404)
                return self._item(self._outputs[id], where)
            case other:
                raise Refusal(f"the type {api.shown(other)} is not supported.", where)

    def _tool(self, tool: Json, where: str) -> Schema:
        self._require_function(tool, where)
        function = api.checked(FunctionToolParam, {"parameters": None, "strict": None} | tool, where)
        return api.tool_schema(function, function["parameters"], where)


def _output(answer: Answer, status: str) -> list[Json]:
    items: list[Json] = []
    if answer.reasoning:
        content = [{"type": "reasoning_text", "text": answer.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": content})
    if answer.has_text:
        part = {"type": "output_text", "text": answer.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]}
        items.append(message | {"status": status})
    for id, call in answer.tool_calls.items():
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        items.append({"type": "function_call", "id": f"fc_{answer.id}{id}", "call_id": id, "status": status} | function)
    return items


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """The type and the fields of each event that builds up an item of the output."""
    if item["type"] == "function_call":
        place = {"item_id": item["id"]}
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part] = item["content"]
        place = {"item_id": item["id"], "content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
