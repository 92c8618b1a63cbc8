"""How far the run has come, how it is doing and what it waits for: `/status`, `/metrics`, the log and the terminal."""

import asyncio
import logging
import math
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, get_args
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rljob.driver.buffer import LedgerEntry
from rljob.errors import TrainerLost, UserError
from rljob.redaction import redact
from rljob.stats.diagnosis import CAUSES, CHECKS, Line, diagnose, relevant, usual_steps
from rljob.stats.prometheus import Exporter, Series
from rljob_api.driver import Diagnosis, Progress, Recovery, Stage
from rljob_api.job import Spec

log = logging.getLogger(__name__)

QUIET_STEPS = 10  # that a finding must be absent for before it is logged as gone, or again
FIRST_SECONDS = 30.0  # of a wait, before the log tells of it
LONGEST_SECONDS = 300.0  # between two lines
RECOVERY_CHARACTERS = 300  # of its message, which an outcome must have room for


class Monitor:
    """Shows the run to the outside. The driver only writes to it, and other threads read it."""

    def __init__(self, namespace: str, name: str) -> None:
        self.name = name
        self.exporter = Exporter(namespace, name)
        self._progress = Progress()
        self._moved = time.monotonic()
        self._spec: Spec | None = None
        self._steps: list[Line] = []
        self._logged: dict[tuple[int, str, str], int] = {}  # level, code and title, with the last step that had them
        self._gauges: dict[str, float | None] = {}
        self._unsaved_seconds: dict[int, float] = {}  # of each step since the last checkpoint
        self.update()

    @property
    def progress(self) -> Progress:
        return self._progress.model_copy(update={"idle_seconds": round(time.monotonic() - self._moved, 1)})

    def begin(self, spec: Spec, lines: Sequence[Line]) -> None:
        """Notes that training starts, after these lines of `metrics.jsonl`."""
        self._spec = spec
        self._steps = relevant(lines)
        self._gauges = {
            "checkpoint_interval_seconds": self._gauges.get("checkpoint_interval_seconds"),
            "checkpoint_timestamp_seconds": time.time(),
            "step_timestamp_seconds": time.time(),
        }
        self.exporter.forget_steps()
        # Their last evaluation may be hours old, and the next one hours away.
        last = next(filter(has_evaluation, reversed(lines)), None)
        if last:
            self._gauges["evaluated_step"] = last["step"]
            self.exporter.add_evaluation({k: v for k, v in last.items() if k.startswith("eval/") and v is not None})
        self._unsaved_seconds = {}
        self.update(step_seconds=self._progress.saved_step_seconds, **self._diagnose())

    def expect_checkpoints(self, every_seconds: float) -> None:
        self._gauges["checkpoint_interval_seconds"] = every_seconds

    def recovering(self, loss: TrainerLost, step: int) -> None:
        """Notes that the trainers are replaced, and go back to `step`."""
        last = self._progress.recovery
        recovery = Recovery(
            number=last.number + 1 if last else 1,
            cause=loss.cause,
            role=loss.role,
            pod=loss.pod,
            message=redact(str(loss))[:RECOVERY_CHARACTERS],
            from_step=max(step, self._progress.step),
            to_step=step,
        )
        self.update(recovery=recovery, stage="Starting", step=step, step_seconds=self._progress.saved_step_seconds)

    def training(self) -> None:
        """Notes that the trainers have loaded their state."""
        recovery = self._progress.recovery
        if recovery and not recovery.finished:
            step = self._progress.step  # an earlier one than was meant, if a checkpoint proved damaged
            recovery = recovery.model_copy(update={"finished": True, "to_step": step})
            log.info("Recovered at step %d. Steps to train again: %d", step, recovery.from_step - step)
        self.update(stage="Training", recovery=recovery)

    def update(self, **fields: Any) -> None:
        """Notes that something moved, and any new values of `Progress`."""
        self._moved = time.monotonic()
        self._gauges["progress_timestamp_seconds"] = time.time()
        if saved := fields.get("last_checkpoint"):
            self._gauges["checkpoint_timestamp_seconds"] = time.time()
            seconds = [self._unsaved_seconds.pop(step) for step in list(self._unsaved_seconds) if step <= saved]
            fields["saved_step_seconds"] = sum(seconds, self._progress.saved_step_seconds)
        if fields:
            self._progress = self._progress.model_copy(update=fields)
        self.exporter.show(self._series())

    def try_ended(self, failed: bool) -> None:
        """Counts a try at a group. Only one that succeeded is progress."""
        self.exporter.add_try(failed)
        if failed:
            self.exporter.show(self._series())
        else:
            self.update()

    def step_done(self, step: int, total: int, values: dict[str, float], entries: Sequence[LedgerEntry]) -> None:
        self._steps = relevant([*self._steps, values])
        self._gauges["step_timestamp_seconds"] = time.time()
        self.exporter.add_step(values, [entry.outcome for entry in entries])
        pace = statistics.fmean(line["time/step"] or 0 for line in usual_steps(self._steps))
        self._unsaved_seconds[step] = values["time/step"]
        self.update(
            step=step,
            step_seconds=self._progress.step_seconds + values["time/step"],
            total_steps=total,
            reward=values.get("reward/avg"),
            tokens_per_second=round(
                values.get("tokens/generated", values.get("tokens/trained", 0)) / values["time/step"], 1
            ),
            remaining_seconds=round((total - step) * pace),
            **self._diagnose(),
        )
        label, key = headline(self._spec)
        log.info(
            "Step %d/%d: %s %.3f, length %.0f, gradient norm %.3g, %.1f s",
            step,
            total,
            label,
            values.get(key, math.nan),
            values["length/avg"],
            values["grad_norm"],
            values["time/step"],
        )
        self._log_changes(step)

    def finish(self, step: int, model_path: str) -> None:
        self.update(stage="Done", step=step, total_steps=step, remaining_seconds=0, model_path=model_path)

    def evaluation_done(self, step: int, values: dict[str, float]) -> None:
        self._gauges["evaluated_step"] = step
        self.exporter.add_evaluation(values)
        self.update()

    def _diagnose(self) -> dict[str, Any]:
        found = diagnose(self._steps, self._spec, self._progress.diagnosis)
        bottleneck = found.bottleneck.text if found.bottleneck else None
        return {"diagnosis": found, "bottleneck": bottleneck, "warnings": [each.text for each in found.warnings]}

    def _log_changes(self, step: int) -> None:
        found = self._progress.diagnosis or Diagnosis()
        findings = [(logging.WARNING, "", warning) for warning in found.warnings]
        if found.bottleneck and len(self._steps) > 2:  # before that, it is mostly start-up
            findings.append((logging.INFO, "Bottleneck - ", found.bottleneck))
        for level, prefix, finding in findings:
            if (level, finding.code, finding.title) not in self._logged:
                log.log(level, "%s%s", prefix, finding.text)
            self._logged[level, finding.code, finding.title] = step
        for (level, code, title), last in list(self._logged.items()):
            if step - last >= QUIET_STEPS:
                del self._logged[level, code, title]
                if level == logging.WARNING:
                    log.info('The warning "%s" has not applied for %d steps.', title, QUIET_STEPS)

    def _series(self) -> Series:
        progress = self._progress
        found = progress.diagnosis or Diagnosis()
        bottleneck = found.bottleneck.code if found.bottleneck else None
        warnings = {warning.code for warning in found.warnings}
        plain = self._gauges | {
            "step": progress.step,
            "total_steps": progress.total_steps,
            "remaining_seconds": progress.remaining_seconds,
            "checkpoint_step": progress.last_checkpoint,
            "producers": progress.producers,
        }
        return {
            **{(name,): value for name, value in plain.items() if value is not None},
            **{("stage", stage): stage == progress.stage for stage in get_args(Stage)},
            **{("bottleneck", cause): cause == bottleneck for cause in CAUSES},
            **{("warning", check): check in warnings for check in CHECKS},
        }


def headline(spec: Spec | None) -> tuple[str, str]:
    """The stat that best shows a job's progress: its name in words, and its key."""
    if spec and spec.is_supervised:
        return "loss", "loss"
    if spec and spec.teacher and not spec.is_scored:
        return "teacher KL", "teacher_kl/avg"
    return "reward", "reward/avg"


def has_evaluation(line: Line) -> bool:
    return any(key.startswith("eval/") for key in line)


def respond(path: str, monitor: Monitor) -> tuple[HTTPStatus, str, bytes]:
    match urlsplit(path).path:
        case "/status":
            return HTTPStatus.OK, "application/json", monitor.progress.model_dump_json().encode()
        case "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, monitor.exporter.render()
        case "/ready":
            stage = monitor.progress.stage
            status = HTTPStatus.SERVICE_UNAVAILABLE if stage == "Checking" else HTTPStatus.OK
            return status, "text/plain", f"{stage}\n".encode()
    return HTTPStatus.NOT_FOUND, "text/plain", b"Try /status or /metrics.\n"


@contextmanager
def serving(monitor: Monitor, port: int, everywhere: bool) -> Iterator[int]:
    """Serves the monitor over HTTP, on loopback or on every address. Yields the port."""
    dual_stack = everywhere and socket.has_dualstack_ipv6()

    class StatusHandler(BaseHTTPRequestHandler):
        """Answers one HTTP request."""

        timeout = 10

        def do_GET(self) -> None:
            status, kind, body = respond(self.path, monitor)
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes and scrapes would drown the run's log."""

    # The socket is made here because HTTPServer looks its own name up in the DNS, and knows one address family.
    server = ThreadingHTTPServer(("", port), StatusHandler, bind_and_activate=False)
    server.socket.close()
    try:
        server.socket = socket.create_server(
            ("" if everywhere else "127.0.0.1", port),
            family=socket.AF_INET6 if dual_stack else socket.AF_INET,
            dualstack_ipv6=dual_stack,
        )
    except OSError as error:
        raise UserError(f"--metrics-port {port} cannot be used ({error.strerror}). Choose another.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.socket.getsockname()[1]
        finally:
            server.shutdown()


@contextmanager
def waiting_for(what: Callable[[], str]) -> Iterator[None]:
    """Logs ever more rarely what the block waits for, so that a worker that hangs does not leave the log silent."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    timer: asyncio.TimerHandle

    # It must not refer to itself: a cycle would keep `what`, and the weight versions behind that, long after the wait.
    def say(again: Callable[..., None]) -> None:
        nonlocal timer
        waited = loop.time() - began
        log.info("Still waiting, after %.0f s, for %s.", waited, what())
        timer = loop.call_later(min(waited, LONGEST_SECONDS), again, again)

    timer = loop.call_later(FIRST_SECONDS, say, say)
    try:
        yield
    finally:
        timer.cancel()
