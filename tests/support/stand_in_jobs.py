"""Jobs for cluster tests that need real pods but no training, which would take a minute to start."""

import json

from support.kube import rljob

READY = """
import http.server, json, pathlib, signal, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers()
        told = pathlib.Path("/tmp/progress")
        more = json.loads(told.read_text() or "{}") if told.exists() else {}
        self.wfile.write(json.dumps({"stage": "Starting", "idleSeconds": int(time.time() - start)} | more).encode())
    def log_message(*_): pass
start = time.time()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("told to stop") or 75))
http.server.socketserver.TCPServer(("", 8090), Handler).serve_forever()
"""


def stand_in(name, program=READY, driver=None, **sections):
    """Its driver runs `program`. Its Ray pods are created, but find no node unless a section says otherwise.

    The usual program adds what is in its /tmp/progress to its status.
    """
    template = {"spec": {"containers": [{"name": "main", "command": ["python", "-c", program]}]}}
    roles = {role: {"pool": "nowhere"} | sections.pop(role, {}) for role in ("head", "producers", "consumers")}
    sections.setdefault("terminationGracePeriodSeconds", 3)  # KubeRay's init container ignores SIGTERM
    return rljob(name, driver={"podTemplate": template} | (driver or {}), **roles, **sections)


def tell(kube, driver, progress):
    """Has a stand-in driver report this."""
    kube.kubectl("exec", "-i", f"job/{driver}", "--", "tee", "/tmp/progress", input=json.dumps(progress))
