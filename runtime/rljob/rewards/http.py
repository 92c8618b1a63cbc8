"""The `http` reward: asks a service for an episode's score, and tries again where that may help."""

import asyncio
import functools
import json
import random
import urllib.parse
from typing import Any

import aiohttp

from rljob import usercode
from rljob.redaction import redact, remember_secrets

_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.5
_READ_BYTES = 65536


async def score(
    completion: str,
    row: dict[str, Any],
    answer: Any,
    messages: list[dict[str, Any]],
    stop_reason: str,
    url: str,
    headers: dict[str, str],
    retries: int,
    request_timeout_seconds: float,
) -> Any:
    """Posts the episode as JSON. The reply is JSON too, with whatever a Python reward may return."""
    episode = {"completion": completion, "row": row, "answer": answer, "messages": messages, "stop_reason": stop_reason}
    remember_secrets({"url": url, "headers": headers})
    body = json.dumps(episode, default=str)
    sent = {name: usercode.with_environment(value, "a header") for name, value in headers.items()}
    sent = {"Content-Type": "application/json"} | sent
    post = functools.partial(_session().post, url, data=body, headers=sent, allow_redirects=False)
    for attempt in range(retries + 1):
        pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
        try:
            async with asyncio.timeout(request_timeout_seconds), post() as response:
                if 200 <= response.status < 300:
                    return _parsed(await response.read())
                cause = f"status {response.status}: {_quoted(await response.content.read(_READ_BYTES))}"
                if target := response.headers.get("Location"):
                    cause = f"status {response.status}, a redirect to {target}. Put that address in `url`"
                if response.status not in _WORTH_RETRYING:
                    break
                asked = response.headers.get("Retry-After", "")
                if asked.isdecimal():
                    pause += int(asked)
        except TimeoutError:
            cause = f"no reply within {request_timeout_seconds:g} s"
        except aiohttp.ClientError as error:
            cause = str(error)
        if attempt < retries:
            await asyncio.sleep(pause)
    host = urllib.parse.urlsplit(url).hostname
    raise ConnectionError(f"request {attempt + 1} to {host} failed, with {redact(cause)}")


def _parsed(reply: bytes) -> Any:
    try:
        result = json.loads(reply)
    except ValueError:
        raise ValueError(f"the service replied with {_quoted(reply)!r}, which is not JSON") from None
    if isinstance(result, dict):  # its texts go to the episode log
        result |= {name: redact(str(value)) for name, value in result.items() if isinstance(value, str | list | dict)}
    return result


def _quoted(reply: bytes) -> str:
    """The start of a reply. It is cut after any secret that it echoes is hidden, or half of one could stay."""
    return redact(reply[:_READ_BYTES].decode(errors="replace"))[:200]


@functools.cache
def _session() -> aiohttp.ClientSession:
    # The reward's `concurrency` is the only limit, so that waiting for a connection is not the request's time.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), trust_env=True)
