"""The API server, in plain JSON. The client's generated models would cost more time than the requests."""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from rljob_api.errors import UserError
from rljob_operator.kube.kinds import Body, Kind

TIMEOUT_SECONDS = 30
_PAGE = 200
_PING_SECONDS = 50  # a load balancer may drop a connection that is silent for a minute


class ApiError(Exception):
    """The API server refused a request, with this HTTP status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)


class Api:
    """An asynchronous client of the API server."""

    def __init__(self, configuration: Configuration) -> None:
        # aiohttp would read the environment on another thread for every request.
        configuration.client_session_kwargs = {"trust_env": False}
        server = urlsplit(configuration.host)
        if not (configuration.proxy or proxy_bypass(server.netloc)):
            configuration.proxy = getproxies().get(server.scheme)
        self._configuration = configuration
        self._client = RESTClientObject(configuration)
        # A process that was frozen may run a pass before the timer that ends its term as the leader.
        self.acting_until = math.inf

    @classmethod
    async def connect(cls) -> Self:
        configuration = Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise UserError(f"Found no cluster to work on: {error} Set KUBECONFIG, or run in a pod.") from None
        return cls(configuration)

    async def aclose(self) -> None:
        await self._client.close()

    async def request(self, method: str, path: str, body: Any = None, **query: Any) -> Body:
        """Sends one request, and returns the reply's body. A PATCH is a JSON patch. Raises ApiError."""
        if method != "GET" and time.monotonic() >= self.acting_until:
            raise TimeoutError("this operator's lease has run out")
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type, "Accept": "application/json"} | await self._identity()
        url = f"{self._configuration.host}{path}?{urlencode({key: value for key, value in query.items() if value})}"
        response = await self._client.request(method, url, headers, body, _request_timeout=TIMEOUT_SECONDS)
        data = await response.read()
        if response.status >= 400:
            is_json = data.startswith(b"{")
            raise ApiError(response.status, json.loads(data).get("message", "") if is_json else data.decode())
        return json.loads(data)

    async def stream(
        self, session: aiohttp.ClientSession, path: str, query: list[tuple[str, str]]
    ) -> aiohttp.ClientWebSocketResponse:
        """Opens an exec. It holds its connection for long, and so takes that from a session of the caller's."""
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await session.ws_connect(
                f"{self._configuration.host}{path}",
                params=query,
                protocols=["v5.channel.k8s.io"],
                headers=await self._identity(),
                ssl=self._client.ssl_context,
                proxy=self._configuration.proxy,
                heartbeat=_PING_SECONDS,
            )

    async def _identity(self) -> dict[str, str]:
        tokens = (await self._configuration.auth_settings()).values()
        return {"User-Agent": "rljob-operator"} | {token["key"]: token["value"] for token in tokens}

    async def find(self, path: str, **query: Any) -> Body | None:
        try:
            return await self.request("GET", path, **query)
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def pages(self, kind: Kind, namespace: str | None, selector: str | None) -> AsyncIterator[Body]:
        """One snapshot of a kind, a page at a time."""
        token = None
        while token != "":
            query = {"labelSelector": selector, "limit": _PAGE, "continue": token}
            page = await self.request("GET", kind.path(namespace), **query)
            token = page["metadata"].get("continue", "")
            yield page
