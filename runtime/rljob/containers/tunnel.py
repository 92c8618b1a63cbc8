"""Port forwarding over a shell's streams, by which a program in a container with no network reaches the endpoint.

A frame is a connection's number, a length and that many bytes. An empty one closes its connection.
"""

import asyncio
import contextlib
import shlex
import struct
from collections.abc import AsyncIterator

from rljob.containers.handle import ContainerFailed
from rljob.containers.shell import CHUNK_BYTES, STDOUT, Shell, first_line

MAX_CONNECTIONS = 256

_HEADER = struct.Struct("!II")
_START_SECONDS = 120
# The container's end, for any Python 3. Its first frame, of connection 0, says that it listens.
_RELAY = f"""
import itertools, os, socket, struct, sys, threading
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
server.bind(("127.0.0.1", int(sys.argv[1])))
server.listen(128)
clients, lock = dict(), threading.Lock()
def send(number, data):
    with lock:
        sys.stdout.buffer.write(struct.pack("!II", number, len(data)) + data)
        sys.stdout.buffer.flush()
def read(number, client):
    try:
        for data in iter(lambda: client.recv({CHUNK_BYTES}), b""):
            send(number, data)
    except OSError:
        pass
    send(number, b"")
    del clients[number]
def accept():
    for number in itertools.count(1):
        clients[number] = server.accept()[0]
        clients[number].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=read, args=(number, clients[number])).start()
send(0, b"")
threading.Thread(target=accept).start()
for header in iter(lambda: sys.stdin.buffer.read(8), b""):
    number, size = struct.unpack("!II", header)
    data = sys.stdin.buffer.read(size)
    try:
        clients[number].sendall(data) if data else clients[number].shutdown(socket.SHUT_RDWR)
    except (KeyError, OSError):
        pass
os._exit(0)
"""


class _Tunnel:
    """The producer's end. It opens connections to one port of loopback, whatever the container sends."""

    def __init__(self, port: int) -> None:
        self.listening = asyncio.get_running_loop().create_future()
        self.errors = b""  # the end of what the relay has complained of
        self._port = port
        self._frames: asyncio.Queue[bytes] = asyncio.Queue(16)
        self._unread = bytearray()
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._readers: set[asyncio.Task[None]] = set()

    async def feed(self) -> AsyncIterator[bytes]:
        yield first_line(f"exec python3 -I -c {shlex.quote(_RELAY)} {self._port}")
        while True:
            yield await self._frames.get()

    async def receive(self, stream: int, data: bytes) -> None:
        if stream != STDOUT:
            self.errors = (self.errors + data)[-300:]
            return
        self._unread += data
        while len(self._unread) >= _HEADER.size:
            number, size = _HEADER.unpack_from(self._unread)
            end = _HEADER.size + size
            if size > CHUNK_BYTES:
                raise ContainerFailed("the tunnel to the endpoint got something that is no frame")
            if len(self._unread) < end:
                return
            content = bytes(self._unread[_HEADER.size : end])
            del self._unread[:end]
            await self._deliver(number, content)

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for writer in self._writers.values():
            writer.close()

    async def _deliver(self, number: int, content: bytes) -> None:
        if not self.listening.done():
            self.listening.set_result(None)
        elif content:
            writer = self._writers.get(number) or await self._connect(number)
            with contextlib.suppress(ConnectionError):  # its reader tells the other end
                writer.write(content)
                await writer.drain()
        elif number in self._writers:
            self._writers.pop(number).close()

    async def _connect(self, number: int) -> asyncio.StreamWriter:
        if len(self._writers) >= MAX_CONNECTIONS:
            raise ContainerFailed(f"the container has over {MAX_CONNECTIONS} connections to the endpoint")
        try:
            reader, self._writers[number] = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError as error:
            raise ContainerFailed(f"the tunnel cannot reach port {self._port}: {error}") from None
        task = asyncio.create_task(self._answer(number, reader))
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)
        return self._writers[number]

    async def _answer(self, number: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(CHUNK_BYTES):
                await self._frames.put(_HEADER.pack(number, len(data)) + data)
        await self._frames.put(_HEADER.pack(number, 0))


@contextlib.asynccontextmanager
async def forwarding(shell: Shell, port: int) -> AsyncIterator[None]:
    """In the block, this port of the container's loopback leads to ours. Raises ContainerFailed if it ever does not."""
    tunnel = _Tunnel(port)
    relay = shell.keep(shell.container.shell(tunnel.feed(), tunnel.receive))

    def check() -> None:
        if relay.done():
            said = tunnel.errors.decode(errors="replace").strip() or f"exit code {relay.result()}"
            raise ContainerFailed(f"the tunnel to the endpoint, which needs python3 in the image, ended: {said}")
        if not tunnel.listening.done():
            raise ContainerFailed(f"the tunnel to the endpoint did not start within {_START_SECONDS} s")

    try:
        await asyncio.wait([tunnel.listening, relay], timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        check()
        yield
        check()
    finally:
        relay.cancel()
        tunnel.close()
