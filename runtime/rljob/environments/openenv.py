"""An OpenEnv server as an environment. It speaks the protocol, so the `openenv` package need not be installed."""

import asyncio
import contextlib
import json
import random
import time
from typing import Any

import aiohttp

from rljob import usercode
from rljob.core import reasoning
from rljob.core.episode import Message
from rljob.errors import UserError

Json = dict[str, Any]

_LARGEST_MESSAGE = 16 * 2**20  # bytes
_LONGEST_ACTION = 100_000  # characters at a reply's end that are searched for one
_MOST_BRACES = 1000  # at which an action is looked for
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the titles of an MCP environment's schema


class OpenEnv:
    """One session of the server: a WebSocket, on which each of the model's turns is an action."""

    def __init__(
        self,
        url: str,
        headers: dict[str, str] | None = None,
        actionField: str | None = None,
        observationField: str | None = None,
        waitSeconds: float = 45,
    ) -> None:
        if not str(url).startswith(("http://", "https://")):
            raise UserError("url should start with http:// or https://.")
        self._url = url.rstrip("/")
        self._headers = {name: usercode.with_environment(text, name) for name, text in (headers or {}).items()}
        self._action_field = actionField
        self._observation_field = observationField
        self._wait_seconds = waitSeconds
        self._is_mcp = False
        self._client: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse[bool] | None = None

    async def reset(self, row: Json) -> str:
        """The server's `reset` gets those of the row's columns that it has parameters for."""
        self._client = aiohttp.ClientSession(headers=self._headers, raise_for_status=True)
        async with self._client.get(f"{self._url}/schema") as response:
            schema = (await response.json())["action"]
        opening = _observed(await self._open(row))
        if opening["done"]:
            raise UserError("the server ended the episode at its reset.")
        return f"{self._shown(opening['observation'])}\n\n{await self._how_to_act(schema)}".strip()

    async def step(self, text: str) -> tuple[list[Message], float, bool]:
        """A reply that is no valid action is answered with an error, and the server's state stays as it was."""
        action = self._action_in(reasoning.after_reasoning(text))
        if action is None:
            return _said("Error: reply with one JSON object."), 0.0, False
        reply = await self._ask("step", action)
        if _code_of(reply) == "VALIDATION_ERROR":
            mistakes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in reply["data"]["errors"]]
            return _said(f"Error: the action is invalid. {'; '.join(mistakes)}"), 0.0, False
        result = _observed(reply)
        return _said(self._shown(result["observation"])), float(result["reward"] or 0), result["done"]

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()
        if self._client:
            await self._client.close()

    async def _open(self, row: Json) -> Json:
        """Connects and resets, as soon as the server has room for another session."""
        assert self._client
        deadline = time.monotonic() + self._wait_seconds
        while True:
            self._socket = await self._client.ws_connect(f"{self._url}/ws", max_msg_size=_LARGEST_MESSAGE)
            reply = await self._ask("reset", row)
            if _code_of(reply) != "CAPACITY_REACHED":
                return reply
            await self._socket.close()
            if time.monotonic() > deadline:
                raise UserError(
                    f"the server had no free session for {self._wait_seconds:g} s. Raise its max_concurrent_envs, "
                    "or set agent.environment.concurrency to each producer's share of them."
                )
            await asyncio.sleep(random.uniform(0.05, 0.5))

    async def _ask(self, kind: str, data: Json) -> Json:
        assert self._socket
        with contextlib.suppress(ConnectionError):  # a server that is full says so and hangs up, which is read next
            await self._socket.send_str(json.dumps({"type": kind, "data": data}, default=str))
        message = await self._socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise UserError(f"the server closed the session ({message.data}).")
        return message.json()

    async def _how_to_act(self, schema: Json) -> str:
        """What the model is told of actions. Where an action is one text, that is its reply, and it is told nothing."""
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        required = schema.get("required", [])
        if schema.get("title") in _MCP_ACTIONS:
            self._is_mcp = True
            tools = _observed(await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
            call = '{"tool_name": NAME, "arguments": {...}}'
            return f"Reply with one JSON object, {call}, which calls one of these tools:\n{_as_text(tools)}"
        if self._action_field and self._action_field not in fields:
            raise UserError(f"actionField is {self._action_field!r}, but an action has {', '.join(fields)}.")
        if not self._action_field and len(fields) == 1 and [each.get("type") for each in fields.values()] == ["string"]:
            (self._action_field,) = fields
        if self._action_field:
            return ""
        shown = {"properties": fields, "required": required} | {key: schema[key] for key in schema.keys() & {"$defs"}}
        return f"Reply with one JSON object of this schema:\n{_as_text(shown)}"

    def _action_in(self, text: str) -> Json | None:
        if self._action_field:
            return {self._action_field: text.strip()}
        action = last_object(text)
        return action | {"type": "call_tool"} if action is not None and self._is_mcp else action

    def _shown(self, observation: Json) -> str:
        """Without its `metadata`, which is not meant for the model and may hold the solution."""
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        if not self._observation_field:
            return _as_text(fields) if fields else ""
        if self._observation_field not in fields:
            raise UserError(f"observationField is {self._observation_field!r}, but it has {', '.join(fields)}.")
        return _as_text(fields[self._observation_field])


def last_object(text: str) -> Json | None:
    """The last JSON object in a text that is not inside another."""
    text = text[-_LONGEST_ACTION:]
    decoder = json.JSONDecoder()
    found = None
    end = 0
    for _ in range(_MOST_BRACES):
        if (start := text.find("{", end)) < 0:
            break
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
    return found


def _code_of(reply: Json) -> str | None:
    return reply["data"].get("code") if reply["type"] == "error" else None


def _observed(reply: Json) -> Json:
    """A reply's `observation`, `reward` and `done`. The server's own error is a failure, and never a reward of 0."""
    if reply["type"] != "observation":
        raise UserError(f"the server answered {_code_of(reply)}: {reply['data'].get('message')!s:.500}")
    return reply["data"]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _said(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
