"""Containers on Kubernetes: pods that the chart's container service makes. `rljob_api.container` has the protocol."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from yarl import URL

from rljob.containers.handle import ContainerFailed
from rljob.containers.shell import STDERR, STDOUT, Receiver
from rljob_api.container import EXEC_PATH, POD_ENV, SERVICE_ENV, TOKEN_ENV, ContainerRequest, ContainerState

log = logging.getLogger(__name__)

_STDIN = b"\x00"
_STATUS = 3
_CLOSE_STDIN = b"\xff\x00"
_PATIENCE_SECONDS = 60  # with a service that is restarting
_HEARTBEAT_SECONDS = 120
_NOTICE_SECONDS = 300


class EpisodePod:
    """A pod, for as long as its lease is open."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, lease: aiohttp.ClientWebSocketResponse) -> None:
        self.key = ""
        self._session = session
        self._url = url
        self._lease = lease
        self._states: asyncio.Queue[ContainerState | None] = asyncio.Queue()
        self._listener = asyncio.create_task(self._listen())  # which also answers the service's pings

    async def next_state(self) -> ContainerState:
        """Raises ContainerFailed if the pod has failed."""
        state = await self._states.get()
        if state is None:
            self._states.put_nowait(None)
            raise ContainerFailed("the connection to the container service was lost, and the container with it")
        if state.phase == "Failed":
            raise ContainerFailed(state.message, state.is_lasting)
        return state

    async def shell(self, feed: AsyncIterator[bytes], receive: Receiver) -> int:
        stream = await _connect(self._session, self._url.with_path(EXEC_PATH), self.key)

        async def write() -> None:
            with contextlib.suppress(ConnectionError):  # a command need not read its input
                async for data in feed:
                    await stream.send_bytes(_STDIN + data)
                await stream.send_bytes(_CLOSE_STDIN)

        writer = asyncio.create_task(write())
        try:
            async for message in stream:
                channel = message.data[0] if message.type is aiohttp.WSMsgType.BINARY and message.data[1:] else None
                if channel in (STDOUT, STDERR):
                    await receive(channel, message.data[1:])
                elif channel == _STATUS:
                    return await self._exit_code(json.loads(message.data[1:]))
        finally:
            writer.cancel()
            await stream.close()
        await self.check()
        raise ContainerFailed("the connection to a command in the container was lost")

    async def check(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._lease.send_str("state")
        await self.next_state()

    async def release(self) -> None:
        self._listener.cancel()
        await self._lease.close()

    async def _listen(self) -> None:
        try:
            async for message in self._lease:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._states.put_nowait(ContainerState.model_validate_json(message.data))
        finally:
            self._states.put_nowait(None)

    async def _exit_code(self, status: dict[str, Any]) -> int:
        if status.get("status") == "Success":
            return 0
        for cause in status.get("details", {}).get("causes", []):
            if cause.get("reason") == "ExitCode":
                return int(cause["message"])
        await self.check()  # which knows the cause better, if the pod has gone
        raise ContainerFailed(f"a command could not run in the container: {status.get('message')}")


class PodRuntime:
    """Asks the container service for pods."""

    concurrency = 4096  # the service has the job's cap

    def __init__(self) -> None:
        self._url = URL(os.environ[SERVICE_ENV]) / os.environ[POD_ENV]
        self._session: aiohttp.ClientSession | None = None
        self._last_notice = -float("inf")

    async def build(self, folder: str, seconds: float) -> str:
        raise ContainerFailed("the task has only a Dockerfile, and no image is built on Kubernetes", is_lasting=True)

    @contextlib.asynccontextmanager
    async def start(self, request: ContainerRequest) -> AsyncIterator[EpisodePod]:
        self._session = self._session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        lease = await _connect(self._session, self._url, os.environ[TOKEN_ENV])
        pod = EpisodePod(self._session, self._url, lease)
        try:
            with contextlib.suppress(ConnectionError):
                await lease.send_str(request.model_dump_json())
            while (state := await pod.next_state()).phase == "Waiting":
                if time.monotonic() > self._last_notice + _NOTICE_SECONDS:
                    self._last_notice = time.monotonic()
                    log.warning("Episodes wait for containers: %s", state.message)
            pod.key = state.key
            yield pod
        finally:
            await pod.release()

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _connect(session: aiohttp.ClientSession, url: URL, token: str) -> aiohttp.ClientWebSocketResponse:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    headers = {"Authorization": f"Bearer {token}"}
    while True:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await session.ws_connect(url, headers=headers, heartbeat=_HEARTBEAT_SECONDS)
        except (aiohttp.ClientError, TimeoutError) as error:
            is_refusal = isinstance(error, aiohttp.WSServerHandshakeError) and error.status < 500
            if is_refusal or time.monotonic() > deadline:
                cause = "does not know this pod or its container" if is_refusal else f"cannot be reached: {error!s}"
                raise ContainerFailed(f"the container service at {url.origin()} {cause}") from None
        await asyncio.sleep(1)
