"""The program at the pod's end of a transfer. It answers requests on its standard input and output.

The plugin sends this source each time, so both ends always agree. It therefore uses only what the image of every
release has: `rljob.storage.Folder` and `rljob report`.

A request is a line of JSON, and so is its reply. A file's content is a run of chunks, each after its length, which ends
with an empty one. Any error ends the program, with its message on stderr.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rljob.storage import Folder

CHUNK_BYTES = 2**20
_LENGTH_BYTES = 4
_VERSION_KEYS = ("size", "mtime", "ETag", "etag", "generation")  # by which each kind of store tells a file's versions


def send_line(stream: IO[bytes], value: Any) -> None:
    stream.write(json.dumps(value).encode() + b"\n")
    stream.flush()


def send_chunk(stream: IO[bytes], chunk: bytes) -> None:
    stream.write(len(chunk).to_bytes(_LENGTH_BYTES))
    stream.write(chunk)


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def received_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Raises EOFError if the stream ends before the file does."""
    while length := int.from_bytes(_exactly(stream, _LENGTH_BYTES)):
        if length > CHUNK_BYTES:
            raise EOFError("the stream is garbled")
        yield _exactly(stream, length)


def _exactly(stream: IO[bytes], count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise EOFError("the connection broke off")
    return data


class Server:
    """Lists, sends and stores files. Whatever it does counts as activity, which keeps the pod alive."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], activity: Path) -> None:
        self._requests = requests
        self._replies = replies
        self._activity = activity

    def serve(self) -> None:
        from rljob.storage import Folder

        actions: dict[str, Any] = {"list": self._list, "get": self._get, "put": self._put, "report": self._report}
        for line in self._requests:
            self._activity.touch()
            request = json.loads(line)
            actions[request.pop("action")](Folder(request.pop("folder")), **request)
            self._replies.flush()

    def _list(self, folder: "Folder") -> None:
        """Each file's size and a mark of its version, by its relative path."""
        with self._busy():
            found = folder.fs.find(folder.path, detail=True)
        files = {
            path.removeprefix(f"{folder.path}/"): [info["size"], str([info.get(key) for key in _VERSION_KEYS])]
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        }
        send_line(self._replies, files)

    def _get(self, folder: "Folder", names: list[str]) -> None:
        for name in names:
            with folder.fs.open(f"{folder.path}/{name}", "rb") as file:
                self._send(file)

    def _report(self, folder: "Folder") -> None:
        with tempfile.TemporaryDirectory() as scratch:
            page = Path(scratch, "report.html")
            with self._busy():
                command = [sys.executable, "-m", "rljob", "report", folder.url, f"--output={page}"]
                done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise OSError(f"cannot make the report. {done.stderr.strip().removeprefix('Error: ')}")
            with page.open("rb") as file:
                self._send(file)

    def _put(self, folder: "Folder", files: list[tuple[str, str, bool]]) -> None:
        """A file gets its name only once it is whole and has the digest that was announced."""
        for name, digest, is_executable in files:
            chunks = self._checked_chunks(name, digest)
            if folder.is_local:
                _store_on_disk(Path(folder.path), name, chunks, is_executable)
            else:
                _store_as_object(folder, name, chunks)
        send_line(self._replies, "stored")

    def _checked_chunks(self, name: str, digest: str) -> Iterator[bytes]:
        seen = hashlib.sha256()
        for chunk in received_chunks(self._requests):
            self._activity.touch()
            seen.update(chunk)
            yield chunk
        if seen.hexdigest() != digest:
            raise OSError(f"{name} changed while it was sent. Submit again.")

    def _send(self, file: IO[bytes]) -> None:
        for chunk in chunks_of(file):
            self._activity.touch()
            send_chunk(self._replies, chunk)
        send_chunk(self._replies, b"")

    @contextmanager
    def _busy(self) -> Iterator[None]:
        done = threading.Event()

        def stay_alive() -> None:
            while not done.is_set():
                self._activity.touch()
                time.sleep(10)

        threading.Thread(target=stay_alive, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _store_on_disk(folder: Path, name: str, chunks: Iterator[bytes], is_executable: bool) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    draft = folder.parent / f".{uuid.uuid4().hex}"  # outside the folder, which a job may read whole
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if is_executable:
            draft.chmod(0o755)
        draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)


def _store_as_object(folder: "Folder", name: str, chunks: Iterator[bytes]) -> None:
    file = folder.fs.open(f"{folder.path}/{name}", "wb")
    try:
        for chunk in chunks:
            file.write(chunk)
    except BaseException:
        with suppress(Exception):
            file.discard()
        file.closed = True  # closing would commit what has come so far
        raise
    file.close()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    try:
        Server(sys.stdin.buffer, replies, Path(sys.argv[1])).serve()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
