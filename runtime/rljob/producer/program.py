"""`agent.program`: runs the user's own agent for an episode, with the endpoint as its model."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from rljob.containers.handle import Container
from rljob.core.episode import CUT_OFF, Prompt, StopReason, branches_of
from rljob.errors import GroupFailed, UserError
from rljob.processes.output import RedactedOutput
from rljob.processes.pool import CallFailed, Pool, Process
from rljob.producer.endpoint import Endpoint, ServedEpisode
from rljob.producer.program_host import Assignment, serve_command, serve_function, serve_in_container
from rljob.producer.session import Session
from rljob.producer.transcript import Transcript
from rljob.redaction import redact, without_episode_keys
from rljob.rewards.functions import RewardResult
from rljob.stats.summary import Summary
from rljob_api.agent import Agent
from rljob_api.pods import bytes_of

_MOST_COMMANDS = 64  # each is an interpreter of its own, where a function's forks share their memory
_POLL_SECONDS = 0.05
# An agent may crash at these. Were that a failure, too long an episode would be played again, and never punished.
_LIMITS = (StopReason.MAX_TURNS, *CUT_OFF)


class RunningProgram:
    """A program's processes, which all its episodes share."""

    def __init__(self, agent: Agent, field: str) -> None:
        program = agent.program
        assert program
        self._agent = agent
        self._seconds = program.timeout_seconds
        self._field = f"{field}.program"
        self._output = RedactedOutput()
        factory: Callable[..., Any] = serve_function
        arguments: tuple = program.function, program.args, self._field, agent.container is not None
        concurrency = program.concurrency
        if program.in_container:
            factory, arguments = serve_in_container, (program.command,)
        elif program.command:
            factory, arguments = serve_command, (program.command, self._field)
            concurrency = concurrency or _MOST_COMMANDS
        memory = bytes_of(program.memory_limit)
        self._pool = Pool(factory, arguments, concurrency, memory, self._output.descriptor, ends_descendants=True)

    async def check(self) -> None:
        """Raises UserError unless the function imports and can be called, or the command is found."""
        try:
            async with self._pool.process():
                pass
        except CallFailed as error:
            raise UserError(str(error) if self._field in str(error) else f"{self._field}: {error}") from None

    async def run(
        self, endpoint: Endpoint, prompt: Prompt, session: Session, container: Container | None
    ) -> Transcript:
        """Plays one episode. Raises GroupFailed if the program fails, unless the policy had run into a limit."""
        agent = self._agent
        try:
            async with (
                self._pool.process() as process,
                endpoint.episode(session, agent.max_turns, agent.response_template) as served,
            ):
                began = time.monotonic()
                result = await self._call(process, served, prompt, container)
        except CallFailed as error:
            raise GroupFailed(redact(f"{self._field} did not start: {error}")) from None
        generating = session.stats.summaries.get("time/generate", Summary("average")).sum
        session.stats.average("time/tools", max(0.0, time.monotonic() - began - generating))
        stop_reason = StopReason.TIMEOUT if result is None else served.stop_reason
        if isinstance(result, CallFailed) and not (served.calls and stop_reason in _LIMITS):
            refused = f" (the endpoint had refused a call: {served.refusal})" if served.refusal else ""
            raise GroupFailed(redact(f"{self._field} failed: {result}{refused}"))
        if not served.calls:
            cause = served.refusal or "Give its client the base_url and api_key of the episode"
            raise GroupFailed(redact(f"{self._field} ended with no reply from the model. {cause}"))
        if not isinstance(result, RewardResult):
            cause = "agent.timeoutSeconds passed" if result is None else f"{stop_reason}, and then {result}"
            result = RewardResult(None, notes={"ended": cause})
        return Transcript(
            without_episode_keys(served.messages),
            without_episode_keys(served.replies),
            without_episode_keys(served.completion),
            stop_reason,
            program_result=result,
            branches=branches_of(without_episode_keys(served.branches)),
        )

    async def close(self) -> None:
        await self._pool.close()
        await asyncio.to_thread(self._output.close)

    async def _call(
        self, process: Process, served: ServedEpisode, prompt: Prompt, container: Container | None
    ) -> RewardResult | CallFailed | None:
        """What the program returned, or how it failed. None if we stopped it."""
        given = Assignment(prompt.fields, served.base_url, served.api_key, served.environment, container)
        call = asyncio.create_task(process.call(given, timeout=self._seconds))
        seconds = self._agent.timeout_seconds or (container.agent_seconds if container else None)
        stop = asyncio.create_task(self._wait_to_stop(served, seconds))
        try:
            done, _ = await asyncio.wait([call, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop.cancel()
            call.cancel()
            await asyncio.gather(call, stop, return_exceptions=True)
        try:
            return call.result() if call in done else None
        except CallFailed as error:
            return error

    async def _wait_to_stop(self, served: ServedEpisode, seconds: float | None) -> None:
        """Returns when the endpoint has failed, or after the agent's time and the first reply."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(served.failed.wait(), seconds)
        while not (served.calls or served.failed.is_set()):
            await asyncio.sleep(_POLL_SECONDS)
