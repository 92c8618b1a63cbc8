"""Leader election. Of the operators that name one Lease, one acts at a time.

No two clocks are compared. A standby takes the Lease once it has seen it unchanged for its whole duration, and a leader
stops well before that much has passed since it sent its last renewal.
"""

import asyncio
import logging
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from rljob_api.errors import UserError
from rljob_api.schema import GROUP
from rljob_operator.kube.client import FAILURES, Api, ApiError
from rljob_operator.kube.kinds import POD, Body, Key, Kind
from rljob_operator.kube.objects import read_pod

logger = logging.getLogger(__name__)

LEASE = Kind("Lease", "coordination.k8s.io", "v1", "leases")
LEASE_LABEL = f"{GROUP}/leader-election"  # on the pods of operators that ask for the Lease
DURATION_SECONDS = 15
ACTING_SECONDS = 10  # after a renewal. The rest of the duration is for requests that are on their way
RENEW_SECONDS = 2
LOOK_SECONDS = 0.5  # between a standby's looks
TRY_SECONDS = 4


class LeaseLost(Exception):
    """The leader could not renew its Lease in time, or found it in another's hands."""


class Lease:
    """One operator's part in an election."""

    def __init__(self, api: Api, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9.-]+", name):
            raise UserError(f"--lease is '{name}', but must be NAMESPACE/NAME, such as rljob/rljob-operator.")
        self._api = api
        self._key = Key(*name.split("/"))
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._told = ""
        self.can_lead = False  # it has had all the answers that it needs to take part

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Waits for the Lease, and hands it back afterwards. If it is lost, cancels the block and raises LeaseLost."""
        await self._acquire()
        self._tell("Leading.")
        try:
            async with asyncio.timeout(self._api.acting_until - time.monotonic()) as term:
                renewing = asyncio.create_task(self._renew(term))
                try:
                    yield
                finally:
                    renewing.cancel()
        except TimeoutError:
            if not term.expired():
                raise
            raise LeaseLost from None
        finally:
            await self._release()

    async def _acquire(self) -> None:
        last: Body = {}
        version = None
        changed = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(TRY_SECONDS):
                    lease = await self._api.find(LEASE.path(*self._key))
                    last = lease["spec"] if lease else last  # the holder of a deleted Lease is still acting
                    if lease and lease["metadata"]["resourceVersion"] != version:
                        version = lease["metadata"]["resourceVersion"]
                        changed = time.monotonic()
                    holder = last.get("holderIdentity")
                    has_expired = time.monotonic() > changed + last.get("leaseDurationSeconds", DURATION_SECONDS)
                    if holder and holder != self._identity and not has_expired:
                        self._tell(f"Standing by for {holder}.")
                    elif pod := await self._unelected_pod():
                        self._tell(f"Waiting for the pod {pod} to end, whose operator acts without a lease.")
                    else:
                        await self._write(lease)
                        self.can_lead = True
                        return
                    self.can_lead = True
            except FAILURES as error:
                if isinstance(error, ApiError) and error.code == 404:
                    raise UserError(f"Cannot create the Lease {'/'.join(self._key)}: {error}.") from None
                if not (isinstance(error, ApiError) and error.code == 409):  # another was quicker
                    self._tell(f"Could not ask for the lease: {error!r}", logging.WARNING)
            await asyncio.sleep(LOOK_SECONDS)

    async def _unelected_pod(self) -> str | None:
        """A rolling update from 0.1.0 starts us beside its pod, which has our service account."""
        selectors = {
            "labelSelector": f"app.kubernetes.io/name=rljob-operator,!{LEASE_LABEL}",
            "fieldSelector": f"spec.serviceAccountName={self._key.name}",
        }
        found = await self._api.request("GET", POD.path(self._key.namespace), **selectors)
        return next((pod.name for pod in map(read_pod, found["items"]) if pod.live(datetime.now(UTC))), None)

    async def _renew(self, term: asyncio.Timeout) -> None:
        while not term.expired():
            term.reschedule(asyncio.get_running_loop().time() + self._api.acting_until - time.monotonic())
            await asyncio.sleep(RENEW_SECONDS)
            try:
                async with asyncio.timeout(TRY_SECONDS):
                    lease = await self._api.find(LEASE.path(*self._key))
                    if lease and lease["spec"].get("holderIdentity") != self._identity:
                        self._api.acting_until = time.monotonic()
                    else:
                        await self._write(lease)
            except FAILURES as error:
                logger.warning("Could not renew the lease: %r", error)

    async def _write(self, lease: Body | None) -> None:
        """Takes or renews the Lease, unless it has changed since it was read."""
        sent = time.monotonic()
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = lease["spec"] if lease else {}
        if spec.get("holderIdentity") != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": now}
        if lease:
            await self._api.request("PUT", LEASE.path(*self._key), lease | {"spec": spec})
        else:
            body = {"metadata": {"name": self._key.name}, "spec": spec}
            await self._api.request("POST", LEASE.path(self._key.namespace), body)
        self._api.acting_until = sent + ACTING_SECONDS

    async def _release(self) -> None:
        if time.monotonic() >= self._api.acting_until:
            return
        holder = "/spec/holderIdentity"
        patch = [{"op": "test", "path": holder, "value": self._identity}, {"op": "remove", "path": holder}]
        try:
            async with asyncio.timeout(TRY_SECONDS):
                await self._api.request("PATCH", LEASE.path(*self._key), patch)
        except FAILURES as error:
            logger.warning("Could not hand the lease back, so it must run out: %r", error)

    def _tell(self, text: str, level: int = logging.INFO) -> None:
        if text != self._told:
            self._told = text
            logger.log(level, "%s", text)
