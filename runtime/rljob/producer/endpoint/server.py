"""The endpoint's HTTP server: routes, keys, the limit on a request's size, streams and errors."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

import xxhash
from aiohttp import web

from rljob.producer.endpoint.api import Answer, Api, Json, ModelCall, Refusal, without_nulls
from rljob.producer.endpoint.body import BodyParser
from rljob.producer.endpoint.episode import Sampling, ServedEpisode
from rljob.producer.session import Session

MAX_REQUEST_BYTES = 16 << 20
KEEP_ALIVE_SECONDS = 15.0  # of silence in a stream
_HOST = "127.0.0.1"  # an agent in a container comes through a tunnel
_BACKLOG = 4096  # connections that are not yet accepted, for a step's episodes all start at once
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}

_Handler = Callable[[web.Request, ServedEpisode], Awaitable[web.StreamResponse]]


class Endpoint:
    """A producer's server. It answers only requests with the key of an episode that is under way."""

    def __init__(self) -> None:
        # Only a job with an outside agent pays for importing the providers' libraries.
        from rljob.producer.endpoint.chat_completions import ChatCompletions
        from rljob.producer.endpoint.messages import AnthropicMessages
        from rljob.producer.endpoint.responses import Responses

        self.port = 0
        self._episodes: dict[str, ServedEpisode] = {}  # by key
        self._openai = ChatCompletions
        self._anthropic = AnthropicMessages
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", "chat/completions", functools.partial(self._reply, ChatCompletions)),
            ("POST", "responses", functools.partial(self._reply, Responses)),
            ("POST", "messages", functools.partial(self._reply, AnthropicMessages)),
            ("POST", "messages/count_tokens", self._count_tokens),
            ("GET", "models", self._models),
            ("GET", "models/{name:.+}", self._models),
        ]
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        for method, path, handler in routes:
            for prefix in ("/v1", "/v1/v1"):  # Anthropic's client adds its own to the `base_url` that it is given
                app.router.add_route(method, f"{prefix}/{path}", functools.partial(self._serve, handler))
        app.router.add_route("*", "/{path:.*}", functools.partial(self._serve, self._not_found))
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    @classmethod
    async def start(cls) -> Self:
        """Listens on a free port of the loopback address, on the running event loop."""
        endpoint = await asyncio.to_thread(cls)
        await endpoint._runner.setup()
        await web.TCPSite(endpoint._runner, _HOST, 0, backlog=_BACKLOG).start()
        endpoint.port = endpoint._runner.addresses[0][1]
        return endpoint

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextlib.asynccontextmanager
    async def episode(
        self, session: Session, max_calls: int, response_template: dict[str, Any] | None = None
    ) -> AsyncIterator[ServedEpisode]:
        """Serves a session, under a key that dies with the block.

        If a call failed by no fault of the agent's, the block raises that failure, since the agent may have hidden it.
        """
        served = ServedEpisode(f"http://{_HOST}:{self.port}", session, max_calls, response_template)
        self._episodes[served.api_key] = served
        try:
            yield served
        except Exception:
            if not served.failure:
                raise
        finally:
            del self._episodes[served.api_key]
            await served.close()
        if served.failure:
            raise served.failure

    async def _serve(self, handler: _Handler, request: web.Request) -> web.StreamResponse:
        """Checks the key before anything is read, and gives each error the provider's own shape."""
        bearer = request.headers.get("Authorization", "").partition(" ")[2]
        served = self._episodes.get(bearer) or self._episodes.get(request.headers.get("x-api-key", ""))
        if not served:
            refusal = Refusal("the API key is wrong, or its episode has ended.", status=401, code="invalid_api_key")
        else:
            try:
                return await handler(request, served)
            except Refusal as error:
                refusal = error
            except Exception as error:
                refusal = served.fail(error)
            served.refusal = str(refusal)
        is_anthropic = "/messages" in request.path or "anthropic-version" in request.headers
        body = (self._anthropic if is_anthropic else self._openai).error(refusal)
        return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})

    async def _reply(self, kind: type[Api], request: web.Request, served: ServedEpisode) -> web.StreamResponse:
        raw = await _read(request)
        api = served.api(kind)
        call = api.read(_parsed(raw, served.bodies))
        idempotency_key = request.headers.get("Idempotency-Key", "")
        digest = xxhash.xxh3_128_digest(raw) + ascii((kind.__name__, idempotency_key)).encode()
        is_retry = bool(idempotency_key) or request.headers.get("x-stainless-retry-count", "0") != "0"
        sampling = served.sample(api, call, digest, is_retry)
        try:
            await asyncio.wait([sampling.task], timeout=KEEP_ALIVE_SECONDS if call.stream else None)
            if not sampling.task.done():
                return await _slow_stream(request, served, api, call, sampling)
        except asyncio.CancelledError:  # the client has hung up
            sampling.is_abandoned = True
            raise
        answer = _result(served, sampling)
        if call.stream:
            return web.Response(body="".join(api.events(call, answer)).encode(), headers=_STREAM_HEADERS)
        return web.json_response(api.response(call, answer))

    async def _count_tokens(self, request: web.Request, served: ServedEpisode) -> web.StreamResponse:
        call = served.api(self._anthropic).read(_parsed(await _read(request), served.bodies))
        return web.json_response({"input_tokens": await served.count_tokens(call)})

    async def _models(self, request: web.Request, served: ServedEpisode) -> web.StreamResponse:
        """The policy, under any name, with the fields of both providers and vLLM's for its context."""
        name = request.match_info.get("name", "policy")
        model = {"id": name, "object": "model", "created": 0, "owned_by": "rljob", "max_model_len": served.max_tokens}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        model |= {"max_input_tokens": served.max_tokens}
        listed = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return web.json_response(model if request.match_info else listed)

    async def _not_found(self, request: web.Request, served: ServedEpisode) -> web.StreamResponse:
        served_paths = "chat/completions, responses, messages, messages/count_tokens and models"
        raise Refusal(f"{request.method} {request.path:.100} is not served. Under /v1 are {served_paths}.", status=404)


async def _read(request: web.Request) -> bytes:
    too_large = Refusal(f"a request may have at most {MAX_REQUEST_BYTES >> 20} MiB.", status=413)
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise Refusal(f"the body could not be read: {error}") from None


def _parsed(raw: bytes, parser: BodyParser) -> Json:
    try:
        return without_nulls(parser.parse(raw), "body")
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}.") from None


def _result(served: ServedEpisode, sampling: Sampling) -> Answer:
    if sampling.task.cancelled():
        served.require_open()
    return sampling.task.result()


async def _slow_stream(
    request: web.Request, served: ServedEpisode, api: Api, call: ModelCall, sampling: Sampling
) -> web.StreamResponse:
    """A stream that has comments until its reply is sampled, so that no client or proxy takes it for dead."""
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        await response.prepare(request)
        while not sampling.task.done():
            await response.write(b": sampling\n\n")
            await asyncio.wait([sampling.task], timeout=KEEP_ALIVE_SECONDS)
        try:
            events = "".join(api.events(call, _result(served, sampling)))
        except Refusal as refusal:
            served.refusal = str(refusal)
            events = api.error_event(refusal)
        await response.write(events.encode())
    except ConnectionError:
        sampling.is_abandoned = True
    return response
