"""Keeps a job's secrets out of what is stored and said: `env` values, headers, and the credentials in URLs."""

import logging
import os
import re
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
EPISODE_KEY_PREFIX = "sk-rljob-"  # by which any process knows a key of the endpoint's

_EPISODE_KEY = re.compile(rf"{EPISODE_KEY_PREFIX}[\w-]+", re.ASCII)
_SHORTEST_SECRET = 6  # shorter values, such as `1` or `INFO`, occur in any text by chance
_URL = re.compile(r"(?<=\w)://[^\s\"<>]+")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ONLY_A_VARIABLE = re.compile(r"([A-Za-z]+ )?\$\{\w+\}")  # as in `Bearer ${TOKEN}`
# A `token` may also be the model's, and a `key` a column's.
_SECRET_NAME = re.compile(
    r"(?!(answer|label|prompt|score|reward|stop|start|end|eos|bos|pad|sep|think)[_-]?(key|token)$)"
    r".*((api|access|secret|private)[_-]?key|(^|[_-])(key|auth|pwd)|token|secret|passw(or)?d|passphrase|credentials?"
    r"|authorization|bearer|cookie|connection[_-]?string)",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile(r"sig|key|token|secret|credential|pass|auth|code", re.IGNORECASE)
# What the model reads, and the user's code. A URL in these is content, and a change to it is a change to the job.
_CONTENT = ("rows", "files", "systemPrompt", "promptTemplate", "chatTemplate", "chatTemplateArgs", "pattern")
_NOT_SECRET = ("configOverrides", "imageProcessorArgs", "responseTemplate", "nodePools", "valueFrom", "envFrom")

Found = dict[str, str]
"""Secrets, each with what to show in its place."""

_known: Found = {}


def public_spec(fields: dict[str, Any]) -> dict[str, Any]:
    """A dumped spec with `***` for each secret. It is still a valid spec, and a second pass changes nothing."""
    return _hidden(fields, {})


def public_url(url: str) -> str:
    """A URL without its password and query. Unlike `redact`, it leaves the rest usable."""
    return _without_credentials(url, {})


def plain_parameters(url: str) -> list[str]:
    """Those of a URL's query that are not named like secrets, such as `model=large`."""
    parameters = url.partition("?")[2].split("&")
    return sorted(each for each in parameters if each and not _SECRET_PARAMETER.search(each.partition("=")[0]))


def remember_secrets(fields: dict[str, Any]) -> None:
    """From now on, `redact` hides the secrets of this dumped spec wherever they turn up, as in a service's reply."""
    found: Found = {}
    _hidden(fields, found)
    _known.update({secret: shown for secret, shown in found.items() if len(secret) >= _SHORTEST_SECRET})


class RedactingFormatter(logging.Formatter):
    """Formats log lines, tracebacks included, without secrets."""

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def redact(text: str) -> str:
    """An error or a log line without the credentials of any URL, and without the secrets that were remembered."""
    text = without_episode_keys(_without_credentials(text, {}))
    if not _known:
        return text
    # In one pass, and past what an earlier pass has put in, so that a second changes nothing.
    texts = sorted({*_known, *_known.values()}, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, texts)), lambda found: _known.get(found[0], found[0]), text)


def without_episode_keys(value: Any) -> Any:
    """A copy of a text, or of the lists and dicts that hold texts. An agent may show the model its own environment."""
    if isinstance(value, list):
        return [without_episode_keys(item) for item in value]
    if isinstance(value, dict):
        return {name: without_episode_keys(item) for name, item in value.items()}
    return _EPISODE_KEY.sub(HIDDEN, value) if isinstance(value, str) else value


def _hidden(value: Any, found: Found, name: str = "", in_args: bool = False) -> Any:
    """A copy of the field `name`. Its secrets are added to `found`."""
    if name in _CONTENT or name in _NOT_SECRET:
        return value
    if (name.lower().endswith("headers") or name == "env") and isinstance(value, dict):
        return {header: _hidden_header(str(text), found) for header, text in value.items()}
    if name == "env" and isinstance(value, list):
        return [_hidden_variable(variable, found) for variable in value]
    if isinstance(value, dict):
        in_args = in_args or name in ("args", "engineArgs")
        return {key: _hidden(inner, found, str(key), in_args) for key, inner in value.items()}
    if isinstance(value, list):
        flags = [_flag(item) for item in [None, *value]]  # `--token SECRET` in a command
        return [_hidden(item, found, flag, in_args or bool(flag)) for flag, item in zip(flags, value, strict=False)]
    if not isinstance(value, str):
        return value
    if in_args and _SECRET_NAME.fullmatch(name):
        found[value] = HIDDEN
        return HIDDEN
    if header := re.fullmatch(r"(Authorization|Cookie|X-[\w-]+): ?(.+)", value, re.IGNORECASE):  # as after `--header`
        return f"{header[1]}: {_hidden_header(header[2], found)}"
    if assigned := re.fullmatch(r"([\w-]+)=(.+)", value):  # `--token=SECRET`, or `TOKEN=SECRET`
        return f"{assigned[1]}={_hidden(assigned[2], found, assigned[1], in_args=True)}"
    return _without_credentials(value, found)


def _flag(word: Any) -> str:
    return word if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else ""


def _hidden_header(value: str, found: Found) -> str:
    for name in _VARIABLE.findall(value):
        found[os.environ.get(name, "").strip()] = f"${{{name}}}"
    if _ONLY_A_VARIABLE.fullmatch(value):
        return value
    found[value.rpartition(" ")[2]] = HIDDEN  # after a scheme such as `Bearer`
    found.update(dict.fromkeys(re.findall(r"=([^\s;,]+)", value), HIDDEN))  # each of its cookies
    return HIDDEN


def _hidden_variable(variable: Any, found: Found) -> Any:
    """An entry of `env` without its value. Messages show that by name, since many values are no secrets."""
    if not isinstance(variable, dict):
        return variable
    name = str(variable.get("name"))
    value = variable.get("value")
    if "secretKeyRef" in (variable.get("valueFrom") or {}):
        found[os.environ.get(name, "").strip()] = f"${{{name}}}"
    if value is None:
        return variable
    found[str(value)] = f"${{{name}}}"
    return variable | {"value": HIDDEN}


def _without_credentials(text: str, found: Found) -> str:
    def cleaned(url: re.Match[str]) -> str:
        whole = url[0].removeprefix("://")
        address = whole.rstrip(".,:;')]}")  # the sentence's own punctuation
        place, mark, query = address.partition("?")
        # A password may hold a slash, but `@` in a path, as in a hub's revision, has no colon before it.
        if login := re.match(r"[^/@]*@(?:[^/@]*@)*|[^/:@]*:(?!\d+/)[^@]*@", place):
            password = login[0][:-1].partition(":")[2] or login[0][:-1]
            found.update(dict.fromkeys((password, unquote(password)), HIDDEN))
            place = f"{HIDDEN}@{place[login.end() :]}"
        if "=" in query:  # and not a glob's `?`
            found[query] = HIDDEN
        for parameter in query.split("&"):
            key, _, secret = parameter.partition("=")
            if _SECRET_PARAMETER.search(key):
                found.update(dict.fromkeys((secret, unquote(secret)), HIDDEN))
        return f"://{place}{mark and '?' + HIDDEN}{whole[len(address) :]}"

    return _URL.sub(cleaned, text)
