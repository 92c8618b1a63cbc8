"""The service's process: leases of pods, and shells in them. `rljob_api.container` has the protocol.

A pod goes in three ways: when its lease closes, with the job's pod that owns it, and in a sweep if no lease names it.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from aiohttp import WSMsgType, web
from pydantic import ValidationError

from rljob_api.container import EXEC_PATH, SHELL, ContainerRequest, ContainerState
from rljob_operator.children.containers import fingerprint
from rljob_operator.containers.pod import NAME_PREFIX, Probe, episode_pod, failed, state_of
from rljob_operator.kube import kinds
from rljob_operator.kube.client import FAILURES, Api, ApiError
from rljob_operator.kube.kinds import MAIN_CONTAINER, POD, Body
from rljob_operator.settings import Settings, first_mistake

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 60
_HEARTBEAT_SECONDS = 120  # after which a lost node's leases close
_POLL_SECONDS = 1  # at most
_POLL_SECONDS_FOR_ROOM = 5
_NAME = "[a-z0-9][-.a-z0-9]{0,252}"
_EXEC_QUERY = [
    ("container", MAIN_CONTAINER),
    *((stream, "true") for stream in ("stdin", "stdout", "stderr")),
    *(("command", word) for word in SHELL),
]


@dataclass
class _Lease:
    """One requested pod."""

    owner: Body  # the pod that asked for it
    request: ContainerRequest
    probe: Probe
    name: str
    may_exist: bool = False
    is_running: bool = False

    @property
    def namespace(self) -> str:
        return self.owner["metadata"]["namespace"]

    @property
    def job(self) -> tuple[str, str]:
        return self.namespace, self.owner["metadata"]["labels"][kinds.UID_LABEL]


class Service:
    """Serves leases and shells."""

    def __init__(self, api: Api, session: aiohttp.ClientSession, settings: Settings, image: str) -> None:
        """`image` is the service's own."""
        self._api = api
        self._session = session
        self._settings = settings
        self._image = image
        self._leases: dict[str, _Lease] = {}  # by key
        self._places: dict[tuple[str, str], asyncio.Semaphore] = {}  # by job, as are the counts
        self._requested: Counter[tuple[str, str]] = Counter()
        self._running: Counter[tuple[str, str]] = Counter()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"/v1/pods/{{namespace:{_NAME}}}/{{pod:{_NAME}}}", self._lease),
            web.get(EXEC_PATH, self._exec),
            web.get("/healthz", self._health),
        ]

    async def sweep(self) -> None:
        """Deletes the episodes' pods that have no lease, such as those of this service's last life."""
        namespaces: list[str | None] = [*self._settings.namespaces]
        for namespace in namespaces or [None]:
            async for page in self._api.pages(POD, namespace, kinds.EPISODE_UID_LABEL):
                leased = {lease.name for lease in self._leases.values()}
                for pod in (item["metadata"] for item in page["items"]):
                    if pod["name"].startswith(NAME_PREFIX) and pod["name"] not in leased:
                        await self._delete(pod["namespace"], pod["name"])

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _lease(self, http: web.Request) -> web.WebSocketResponse:
        owner = await self._caller(http)
        assert http.transport
        probe = Probe(self._image, *http.transport.get_extra_info("sockname")[:2])
        socket = web.WebSocketResponse(heartbeat=_HEARTBEAT_SECONDS, max_msg_size=2**16)
        await socket.prepare(http)
        first = await socket.receive()
        if first.type is not WSMsgType.TEXT:
            return socket
        try:
            request = ContainerRequest.model_validate_json(first.data)
        except ValidationError as error:
            await _tell(socket, failed(f"the container service refused: {first_mistake(error)}", is_lasting=True))
            return socket
        # A dataset's rows may name images, so the operator cannot have checked them all.
        if not self._settings.guard_rails.of(owner["metadata"]["namespace"]).allows("images", request.image):
            remedy = "Use another, or ask the administrator for the chart's guardRails.images"
            message = f"the cluster's guard rails refuse the image {request.image}. {remedy}"
            await _tell(socket, failed(message, is_lasting=True))
            return socket
        lease = _Lease(owner, request, probe, NAME_PREFIX + secrets.token_hex(8))
        holder = asyncio.create_task(self._hold(lease, socket))
        try:
            async for _ in socket:
                if lease.is_running:
                    await _tell(socket, await self._checked_state(lease))
        finally:
            holder.cancel()
            await asyncio.wait([holder])
        return socket

    async def _caller(self, http: web.Request) -> Body:
        """The job's pod that the request names, if it bears that pod's token."""
        namespace = http.match_info["namespace"]
        if self._settings.namespaces and namespace not in self._settings.namespaces:
            raise web.HTTPForbidden
        try:
            pod = await self._api.find(POD.path(namespace, http.match_info["pod"]))
        except FAILURES as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        metadata = pod["metadata"] if pod else {}
        expected = metadata.get("annotations", {}).get(kinds.TOKEN_ANNOTATION, "").encode()
        is_of_a_job = {kinds.JOB_LABEL, kinds.UID_LABEL} <= metadata.get("labels", {}).keys()
        if not (pod and is_of_a_job and hmac.compare_digest(expected, fingerprint(_bearer(http)).encode())):
            raise web.HTTPForbidden
        return pod

    async def _hold(self, lease: _Lease, socket: web.WebSocketResponse) -> None:
        """Starts the pod, and keeps it until this is cancelled."""
        key = secrets.token_hex(32)
        async with self._place(lease, socket):
            self._leases[key] = lease
            try:
                state = await self._start(lease, socket)
                if state.phase == "Running":
                    lease.is_running = True
                    self._running[lease.job] += 1
                    await _tell(socket, state.model_copy(update={"key": key}))
                    await asyncio.Event().wait()
                message = f"a container of {lease.request.image} did not start: {state.message}"
                logger.warning("%s/%s: %s", lease.namespace, lease.owner["metadata"]["name"], message)
                await _tell(socket, failed(message, state.is_lasting))
            finally:
                del self._leases[key]
                self._running[lease.job] -= lease.is_running
                if lease.may_exist:
                    await asyncio.shield(self._delete(lease.namespace, lease.name))

    @contextlib.asynccontextmanager
    async def _place(self, lease: _Lease, socket: web.WebSocketResponse) -> AsyncIterator[None]:
        """One of the job's places, in the order of asking."""
        job = lease.job
        cap = self._settings.containers.max_per_job
        places = self._places.setdefault(job, asyncio.Semaphore(cap))
        self._requested[job] += 1
        try:
            if places.locked():
                await _tell(socket, _waiting(f"the job has the {cap} that the chart's containers.maxPerJob allows"))
            async with places:
                yield
        finally:
            self._requested[job] -= 1
            if not self._requested[job]:
                del self._requested[job], self._places[job], self._running[job]

    async def _start(self, lease: _Lease, socket: web.WebSocketResponse) -> ContainerState:
        """Waits until the pod runs or has failed."""
        seconds = lease.request.start_timeout_seconds
        deadline = time.monotonic() + seconds
        pause = 0.1
        told = ""
        while (state := await self._advance(lease)).phase == "Waiting":
            if state.message and self._running[lease.job]:  # there will be room when one of those ends
                deadline = time.monotonic() + seconds
            if time.monotonic() > deadline:
                cause = state.message or "its pod was still being created, or its image pulled"
                return failed(f"startTimeoutSeconds ({seconds:g}) passed: {cause}")
            if state.message and not told:
                told = state.message
                await _tell(socket, state)
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, _POLL_SECONDS_FOR_ROOM if state.message else _POLL_SECONDS)
        return state

    async def _advance(self, lease: _Lease) -> ContainerState:
        """Looks at the pod, or tries to create it."""
        try:
            if lease.may_exist:
                return state_of(await self._api.find(POD.path(lease.namespace, lease.name)))
            return await self._create(lease)
        except FAILURES as error:
            return _after_error(error)

    async def _create(self, lease: _Lease) -> ContainerState:
        try:
            pod = episode_pod(lease.name, lease.request, lease.owner, self._settings.containers, lease.probe)
        except ValueError as error:
            return failed(f"the chart's {error}", is_lasting=True)
        lease.may_exist = True
        try:
            return state_of(await self._api.request("POST", POD.path(lease.namespace), pod, fieldValidation="Strict"))
        except ApiError as error:
            lease.may_exist = error.code >= 500
            raise

    async def _checked_state(self, lease: _Lease) -> ContainerState:
        state = await self._advance(lease)
        return state if state.phase == "Running" else failed(f"the container was lost: {state.message}")

    async def _delete(self, namespace: str, name: str) -> None:
        try:
            await self._api.request("DELETE", POD.path(namespace, name), {"gracePeriodSeconds": 0})
        except FAILURES as error:
            if not (isinstance(error, ApiError) and error.code == 404):
                logger.warning("Could not delete %s/%s, which is left to a sweep: %r", namespace, name, error)

    async def _exec(self, http: web.Request) -> web.WebSocketResponse:
        """Passes frames between the caller and a shell in the pod whose key it bears."""
        lease = self._leases.get(_bearer(http))
        if not lease:
            raise web.HTTPForbidden
        socket = web.WebSocketResponse(heartbeat=_HEARTBEAT_SECONDS, compress=False)
        await socket.prepare(http)
        try:
            shell = await self._api.stream(self._session, POD.path(lease.namespace, lease.name, "exec"), _EXEC_QUERY)
        except FAILURES as error:
            status = ContainerState(phase="Failed", message=f"the API server refused an exec: {error!s:.200}")
            with contextlib.suppress(ConnectionError):
                await socket.send_bytes(b"\x03" + status.model_dump_json().encode())
            return socket
        inward = asyncio.create_task(_pass_on(socket, shell))
        outward = asyncio.create_task(_pass_on(shell, socket))
        try:
            await asyncio.wait([inward, outward], return_when=asyncio.FIRST_COMPLETED)
        finally:
            inward.cancel()
            outward.cancel()
            await asyncio.wait([inward, outward])
            await shell.close()
        return socket


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pass_on(source: _Socket, target: _Socket) -> None:
    """Runs until the source closes. A command's output must still arrive when its input no longer can."""
    async for message in source:
        if message.type is WSMsgType.BINARY:
            with contextlib.suppress(ConnectionError):
                await target.send_bytes(message.data)


def _after_error(error: Exception) -> ContainerState:
    """What an error of the API server means for a pod that has yet to start."""
    message = str(error) or repr(error)
    if not isinstance(error, ApiError) or error.code in (409, 429) or error.code >= 500 or "exceeded quota" in message:
        return _waiting(message)
    if "violates PodSecurity" in message:
        message += ". Set agent.container.user to an id other than 0, or use a namespace that allows `baseline`"
    return failed(message, is_lasting=True)


def _waiting(message: str) -> ContainerState:
    return ContainerState(phase="Waiting", message=message)


def _bearer(http: web.Request) -> str:
    return http.headers.get("Authorization", "").removeprefix("Bearer ")


async def _tell(socket: web.WebSocketResponse, state: ContainerState) -> None:
    with contextlib.suppress(ConnectionError):  # its reader is about to see that too
        await socket.send_str(state.model_dump_json())


async def serve_containers(settings: Settings, image: str, host: str | None, port: int) -> None:
    """Runs until SIGTERM."""
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with (
        contextlib.aclosing(await Api.connect()) as api,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        service = Service(api, session, settings, image)
        app = web.Application()
        app.add_routes(service.routes())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
            logger.info("Making containers in %s.", ", ".join(settings.namespaces) or "all namespaces")
            while not stop.is_set():
                try:
                    await service.sweep()
                except FAILURES as error:
                    logger.warning("Could not list the episodes' pods: %r", error)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), SWEEP_SECONDS)
        finally:
            await runner.cleanup()
