"""What `run` and `profile` share: they take long, are watched from outside, and stop in good order at a signal."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from rljob.cli.errors import SIGNALS, Ending
from rljob_api.driver import MANAGED_ENV

if TYPE_CHECKING:
    from rljob.driver.status import Monitor

log = logging.getLogger(__name__)


def is_managed() -> bool:
    """Whether the operator has started this process."""
    return bool(os.environ.get(MANAGED_ENV))


@contextmanager
def monitored(namespace: str | None, name: str, metrics_port: int | None, ending: Ending) -> Iterator["Monitor"]:
    """Meanwhile, whatever users' code prints goes to stderr."""
    from rljob.driver.status import Monitor, serving

    monitor = Monitor(namespace or "", name)
    ending.progress = lambda: monitor.progress
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if metrics_port is not None:
            port = stack.enter_context(serving(monitor, metrics_port, everywhere=is_managed()))
            log.info("Serving /metrics and /status on port %d", port)
        log.info("Checking %s", name)
        yield monitor


@contextmanager
def handling_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """On the running event loop. Afterwards signals are ignored, since all that is left is to tidy up."""
    loop = asyncio.get_running_loop()
    for number in SIGNALS:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
