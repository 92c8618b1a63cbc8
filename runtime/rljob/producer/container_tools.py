"""The built-in tools `bash` and `files`, which work in the episode's container."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rljob.containers.handle import KEPT_OUTPUT_BYTES, Container, quoted_path, writing


class ContainerTool(NamedTuple):
    """A tool. `run` takes a container, seconds and the arguments. The model hears of an OSError or a ValueError."""

    name: str
    description: str
    run: Callable[..., Awaitable[str]]
    texts: dict[str, str]  # its required parameters, with what each means
    numbers: dict[str, str] = {}  # its optional ones  # noqa: RUF012

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: {"type": "string", "description": meaning} for name, meaning in self.texts.items()}
        properties |= {name: {"type": "integer", "description": meaning} for name, meaning in self.numbers.items()}
        parameters = {"type": "object", "properties": properties, "required": list(self.texts)}
        return {"name": self.name, "description": self.description, "parameters": parameters}

    async def call(self, container: Container, seconds: float, arguments: dict[str, Any]) -> str:
        wrong = [f"{name}: it is needed, as text" for name in self.texts if not isinstance(arguments.get(name), str)]
        for name, value in arguments.items():
            if name in self.numbers and (type(value) is not int or value < 1):
                wrong.append(f"{name}: it must be a whole number from 1")
            elif name not in self.texts | self.numbers:
                wrong.append(f"{name[:100]}: there is no such parameter")
        if wrong:
            raise ValueError(f"wrong arguments. {'; '.join(wrong)}")
        return await self.run(container, seconds, **arguments)


async def _bash(container: Container, seconds: float, command: str) -> str:
    result = await container.exec_async(f"exec 2>&1; {command}", timeout_seconds=seconds)
    output = (result.stdout + result.stderr).rstrip()  # a syntax error comes before the redirection
    if result.exit_code:  # its cause stands first, so that it outlasts the usual truncation
        cause = result.stopped or f"exit code {result.exit_code}"
        raise OSError(cause + (f"\nOutput:\n{output}" if output else ""))
    return output


async def _read_file(container: Container, seconds: float, path: str, first_line: int = 1) -> str:
    result = await container.exec_async(f"tail -n +{first_line} {quoted_path(path)}", timeout_seconds=seconds)
    return result.checked(f"read {path}").stdout


async def _write_file(container: Container, seconds: float, path: str, content: str | bytes) -> str:
    result = await container.exec_async(writing(path), stdin=content, timeout_seconds=seconds)
    result.checked(f"write {path}")
    return f"Wrote {path}."


async def _edit_file(container: Container, seconds: float, path: str, old: str, new: str) -> str:
    result = await container.exec_async(f"head -c {KEPT_OUTPUT_BYTES} {quoted_path(path)}", timeout_seconds=seconds)
    content = result.checked(f"read {path}").stdout_bytes  # bytes, so that all else stays whatever its encoding
    if len(content) == KEPT_OUTPUT_BYTES:
        raise ValueError(f"{path} is too large to edit: the limit is {KEPT_OUTPUT_BYTES >> 20} MiB.")
    count = content.count(old.encode()) if old else 0
    if count != 1:
        raise ValueError(f"`old` occurs {count} times in {path}, but must occur exactly once.")
    await _write_file(container, seconds, path, content.replace(old.encode(), new.encode()))
    return f"Edited {path}."


_PATH = {"path": "The file's path."}
TOOLS = {
    "bash": [
        ContainerTool(
            "bash",
            "Runs a shell command and returns what it prints. Files and background processes stay between calls, "
            "but each call starts in the same folder, with the same variables.",
            _bash,
            {"command": "The command."},
        )
    ],
    "files": [
        ContainerTool(
            "read_file", "Returns a file's text.", _read_file, _PATH, {"first_line": "The line to start at."}
        ),
        ContainerTool("write_file", "Creates or replaces a file.", _write_file, _PATH | {"content": "Its text."}),
        ContainerTool(
            "edit_file",
            "Replaces a piece of a file's text.",
            _edit_file,
            _PATH | {"old": "The text to replace, which must occur exactly once.", "new": "The text to put there."},
        ),
    ],
}
