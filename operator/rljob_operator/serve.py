"""The operator's process. While it leads, kopf's watches fill the cache and the queue, and workers run the passes."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import aclosing, closing, nullcontext
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rljob_api.errors import UserError
from rljob_operator.kube.client import FAILURES, Api
from rljob_operator.kube.informer import Cache, WorkQueue
from rljob_operator.kube.kinds import EVENT, JOB_LABEL, OWNERS, RAYCLUSTER, Key, Kind
from rljob_operator.kube.lease import Lease, LeaseLost
from rljob_operator.metrics import Metrics
from rljob_operator.observe import Observer, Poller
from rljob_operator.reconcile import Reconciler
from rljob_operator.settings import Settings
from rljob_operator.transfers import RLTRANSFER, Transfers

logger = logging.getLogger(__name__)

WORKERS = 16
STUCK_SECONDS = 180
RESYNC_SECONDS = 300
DISCOVERY_SECONDS = 3


class _NoDiffBase(kopf.MultiDiffBaseStorage):
    """Spares kopf a deep copy of every object, for change handlers that we do not have."""

    def build(self, **_: Any) -> Any:
        return {}


class Operator:
    """The leader's work: wires the watches, the cache, the queue and the workers together."""

    def __init__(
        self, api: Api, session: aiohttp.ClientSession, settings: Settings, metrics: Metrics, kuberay: bool
    ) -> None:
        self._api = api
        self._settings = settings
        self._kuberay = kuberay
        self._queue = WorkQueue()
        self._cache = Cache(self._queue.add)
        self._poller = Poller(session, settings.poll_seconds, self._queue.add)
        observer = Observer(api, self._cache, self._poller, kuberay)
        self._metrics = metrics
        self._metrics.waiting_jobs.set_function(self._queue.waiting)
        self._reconciler = Reconciler(api, self._cache, observer, self._metrics, settings)
        self._transfers = Transfers(api, settings)
        self._kinds = [*OWNERS.values(), *observer.child_kinds]
        self.synced: float | None = None

    async def run(self, catch_signals: Callable[[], None]) -> None:
        """Returns when there are other kinds to watch."""
        await self._sync()  # before any pass, which would take a child that is not listed yet for a missing one
        loops = [self._queue.work(self._reconcile) for _ in range(WORKERS)]
        others = (self._transfers.run(), self._await_kuberay(), self._resync(), self._watch(catch_signals))
        with closing(self._poller):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(loop) for loop in (*loops, *others)]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()

    def fault(self) -> str | None:
        """Why the process should be restarted, if it should."""
        if (stuck := self._queue.stuck_seconds()) > STUCK_SECONDS:
            return f"the queue has been stuck for {stuck:.0f} s"
        if self.synced is not None and time.monotonic() > self.synced + 3 * RESYNC_SECONDS:
            return "the jobs have not been listed for too long"
        return None

    async def _reconcile(self, key: Key) -> float | None:
        with self._metrics.reconcile_seconds.time(), self._metrics.reconcile_errors.count_exceptions():
            return await self._reconciler.reconcile(key)

    async def _watch(self, catch_signals: Callable[[], None]) -> None:
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True  # it needs rights to list namespaces and CRDs
        settings.posting.enabled = False
        settings.process.ultimate_exiting_timeout = None  # it would kill a process that only ceases to lead
        settings.persistence.diffbase_storage = _NoDiffBase(storages=[])
        settings.queueing.idle_timeout = 0.5
        settings.queueing.exit_timeout = 0.5
        settings.networking.request_timeout = 60
        settings.networking.connect_timeout = 10
        settings.watching.server_timeout = 600
        settings.watching.client_timeout = 660
        settings.watching.chunk_size = 200
        for kind in (*self._kinds, EVENT):
            resource = (kind.group, kind.version, kind.plural)
            kopf.on.event(*resource, id=kind.plural, param=kind, registry=registry)(self._on_event)
            if kind is EVENT:
                settings.watching.field_selectors[resource] = "type=Warning"
            elif kind.name not in OWNERS:
                settings.watching.label_selectors[resource] = JOB_LABEL
        resource = (RLTRANSFER.group, RLTRANSFER.version, RLTRANSFER.plural)
        kopf.on.event(*resource, id=RLTRANSFER.plural, registry=registry)(self._transfers.on_event)
        kopf.on.login(registry=registry)(kopf.login_via_client)
        namespaces = self._settings.namespaces
        ours = asyncio.all_tasks()
        tasks = await kopf.spawn_tasks(
            # Without one, kopf looks up a user name, which a pod's user id may not have.
            identity="rljob-operator",  # type: ignore[arg-type]
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not namespaces,
            namespaces=namespaces,
        )
        catch_signals()  # kopf has taken them, and would let passes run for another five seconds
        await kopf.run_tasks(tasks, ignored=ours)

    async def _on_event(self, *, event: Any, param: Any = None, **_: Any) -> None:
        deleted = event["type"] == "DELETED"
        if param is EVENT:
            self._cache.put_warning(event["object"], deleted)
        else:
            self._cache.put(param, event["object"], deleted)

    async def _sync(self) -> None:
        namespaces: list[str | None] = [*self._settings.namespaces]
        for namespace in namespaces or [None]:
            for kind in self._kinds:
                await self._cache.refresh(self._api, kind, namespace)
        self.synced = time.monotonic()

    async def _resync(self) -> None:
        """Makes up for a watch that has gone deaf, or has missed a deletion."""
        while True:
            deleted = self._cache.deleted()
            await asyncio.sleep(RESYNC_SECONDS)
            self._cache.forget(deleted)
            try:
                await self._sync()
            except FAILURES as error:
                logger.warning("Could not list the jobs and their children: %r", error)

    async def _await_kuberay(self) -> None:
        while True:
            await asyncio.sleep(DISCOVERY_SECONDS)
            try:
                if not self._kuberay and await _serves(self._api, RAYCLUSTER):
                    return
            except FAILURES as error:
                logger.warning("Could not look for KubeRay: %r", error)


class Replica:
    """Serves the probes and `/metrics`, and runs an operator for one term as the leader."""

    def __init__(self, api: Api, settings: Settings, lease: Lease | None) -> None:
        self._api = api
        self._settings = settings
        self._lease = lease
        self._metrics = Metrics()
        self._operator: Operator | None = None
        self._term: asyncio.Task[None]

    async def run(self, host: str | None, port: int) -> bool:
        """Returns whether to run again."""
        app = web.Application()
        routes = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._scrape}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            self._term = asyncio.create_task(self._lead())
            self._catch_signals()
            await asyncio.wait([self._term])
        finally:
            await runner.cleanup()
        if not self._term.cancelled():
            self._term.result()
        return not self._term.cancelled()

    def _catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._term.cancel)

    async def _lead(self) -> None:
        try:
            async with self._lease.held() if self._lease else nullcontext():
                await self._operate()
        except LeaseLost:
            logger.warning("Lost the lease, and stopped acting.")

    async def _operate(self) -> None:
        for name, kind in OWNERS.items():
            if not await _serves(self._api, kind):
                raise UserError(f"This cluster has no {name} kind. Install the chart, or run `kubectl apply -f crds/`.")
        kuberay = await _serves(self._api, RAYCLUSTER)
        scope = ", ".join(self._settings.namespaces) or "all namespaces"
        logger.info("Serving %s%s.", scope, "" if kuberay else ", without KubeRay")
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False) as session:
            self._operator = Operator(self._api, session, self._settings, self._metrics, kuberay)
            self._metrics.is_leading = True
            try:
                await self._operator.run(self._catch_signals)
            finally:
                self._metrics.is_leading = False

    async def _health(self, _: web.Request) -> web.Response:
        fault = self._operator.fault() if self._operator else None
        return web.Response(status=503, text=fault) if fault else web.Response(text="ok")

    async def _readiness(self, request: web.Request) -> web.Response:
        """A standby is ready, or no rolling update would end."""
        is_ready = self._lease.can_lead if self._lease else self._operator and self._operator.synced is not None
        return await self._health(request) if is_ready else web.Response(status=503, text="starting")

    async def _scrape(self, _: web.Request) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _serves(api: Api, kind: Kind) -> bool:
    group = await api.find(kind.root)
    return group is not None and any(resource["name"] == kind.plural for resource in group["resources"])


async def serve(settings: Settings, host: str | None, port: int, lease: str | None = None) -> bool:
    """Runs until SIGTERM, until the lease is lost, or until KubeRay is installed. Returns whether to run again."""
    async with aclosing(await Api.connect()) as api:
        return await Replica(api, settings, Lease(api, lease) if lease else None).run(host, port)
