"""The operator's process: kopf's watches fill the cache and the queue, and workers take passes from the queue."""

import asyncio
import logging
import time
from contextlib import aclosing
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rljob_api.errors import UserError
from rljob_operator.kube.client import FAILURES, Api
from rljob_operator.kube.informer import Cache, WorkQueue
from rljob_operator.kube.kinds import EVENT, JOB_LABEL, OWNERS, RAYCLUSTER, Key, Kind
from rljob_operator.metrics import Metrics
from rljob_operator.observe import Observer, Poller
from rljob_operator.reconcile import Reconciler
from rljob_operator.settings import Settings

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
    """Wires the watches, the cache, the queue and the workers together, and serves the probes and `/metrics`."""

    def __init__(self, api: Api, session: aiohttp.ClientSession, settings: Settings, kuberay: bool) -> None:
        self._api = api
        self._settings = settings
        self._kuberay = kuberay
        self._queue = WorkQueue()
        self._cache = Cache(self._queue.add)
        observer = Observer(api, self._cache, Poller(session, settings.poll_seconds, self._queue.add), kuberay)
        self._metrics = Metrics()
        self._metrics.waiting_jobs.set_function(self._queue.waiting)
        self._reconciler = Reconciler(api, self._cache, observer, self._metrics, settings)
        self._kinds = [*OWNERS.values(), *observer.child_kinds]
        self._synced: float | None = None

    async def run(self, host: str | None, port: int) -> bool:
        """Returns whether to run again, with other kinds to watch."""
        app = web.Application()
        routes = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._scrape}
        app.add_routes(web.get(path, handler) for path, handler in routes.items())
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            await self._sync()  # before any pass, which would take a child that is not listed yet for a missing one
            loops = [self._queue.work(self._reconcile) for _ in range(WORKERS)]
            async with asyncio.TaskGroup() as group:
                arrival = group.create_task(self._await_kuberay())
                tasks = [arrival, *(group.create_task(loop) for loop in (*loops, self._resync(), self._watch()))]
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            await runner.cleanup()
        return arrival in done

    async def _reconcile(self, key: Key) -> float | None:
        with self._metrics.reconcile_seconds.time(), self._metrics.reconcile_errors.count_exceptions():
            return await self._reconciler.reconcile(key)

    async def _watch(self) -> None:
        """Returns at SIGTERM."""
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True  # it needs rights to list namespaces and CRDs
        settings.posting.enabled = False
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
        kopf.on.login(registry=registry)(kopf.login_via_client)
        namespaces = self._settings.namespaces
        await kopf.operator(
            # Without one, kopf looks up a user name, which a pod's user id may not have.
            identity="rljob-operator",  # type: ignore[arg-type]
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not namespaces,
            namespaces=namespaces,
        )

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
        self._synced = time.monotonic()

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

    async def _health(self, _: web.Request) -> web.Response:
        if (stuck := self._queue.stuck_seconds()) > STUCK_SECONDS:
            return web.Response(status=503, text=f"the queue has been stuck for {stuck:.0f} s")
        if self._synced is not None and time.monotonic() > self._synced + 3 * RESYNC_SECONDS:
            return web.Response(status=503, text="the jobs have not been listed for too long")
        return web.Response(text="ok")

    async def _scrape(self, _: web.Request) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _readiness(self, request: web.Request) -> web.Response:
        return web.Response(status=503, text="starting") if self._synced is None else await self._health(request)


async def _serves(api: Api, kind: Kind) -> bool:
    group = await api.find(kind.root)
    return group is not None and any(resource["name"] == kind.plural for resource in group["resources"])


async def serve(settings: Settings, host: str | None, port: int) -> bool:
    """Runs until SIGTERM, or until KubeRay is installed. Returns whether to run again."""
    async with aclosing(await Api.connect()) as api:
        for name, kind in OWNERS.items():
            if not await _serves(api, kind):
                raise UserError(f"This cluster has no {name} kind. Install the chart, or run `kubectl apply -f crds/`.")
        kuberay = await _serves(api, RAYCLUSTER)
        scope = ", ".join(settings.namespaces) or "all namespaces"
        logger.info("Serving %s%s.", scope, "" if kuberay else ", without KubeRay")
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False) as session:
            return await Operator(api, session, settings, kuberay).run(host, port)
