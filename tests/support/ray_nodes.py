"""A Ray cluster of several nodes on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rljob.cluster.startup import EMBEDDED_ENV

HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's outer address


class Nodes:
    def __init__(self, stack, home):
        self.stack, self.home = stack, home
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # else a stock head asks for the cloud's metadata
        self.env = EMBEDDED_ENV | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        self.env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.address = f"{HOST}:{self.port}"

    def start(self, resources, head=False):
        role = ["--head", f"--port={self.port}", "--include-dashboard=false"] if head else []
        command = [sys.executable, "-m", "rljob.cluster.node", "start", "--block", f"--node-ip-address={HOST}"]
        command += role or [f"--address={self.address}"]
        command += ["--num-cpus=1", f"--resources={json.dumps(resources)}", "--object-store-memory=100000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        log = self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        node = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log, start_new_session=True)
        self.stack.callback(node.wait)
        self.stack.callback(node.terminate)
        return node


@contextmanager
def ray_nodes():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home, ExitStack() as stack:
        yield Nodes(stack, home)
