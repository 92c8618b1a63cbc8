"""One episode at the endpoint: its key, its limits, its clients' retries, and what came of it."""

import asyncio
import logging
import secrets
from dataclasses import dataclass
from typing import Any, TypeVar

from rljob.core.episode import Message, StopReason
from rljob.errors import GroupFailed, UserError, WorkerLost, first_line
from rljob.producer.endpoint.api import Answer, Api, ModelCall, Refusal
from rljob.producer.endpoint.body import BodyParser
from rljob.producer.endpoint.conversation import Conversations
from rljob.producer.session import ContextFull, Session

log = logging.getLogger(__name__)

A = TypeVar("A", bound=Api)


@dataclass(eq=False)
class Sampling:
    """A reply that is being sampled, or is stored for a retry. It goes on when its client hangs up."""

    task: asyncio.Task[Answer]
    digest: bytes  # of its request
    is_abandoned: bool = False  # its client hung up before it had the reply


class ServedEpisode:
    """Where an episode's agent calls the model, and afterwards what it did."""

    def __init__(self, origin: str, session: Session, max_calls: int, response_template: dict[str, Any] | None) -> None:
        self.base_url = f"{origin}/v1"
        self.api_key = f"sk-rljob-{secrets.token_hex(24)}"
        self.environment = {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,  # its older name, which LiteLLM and LangChain read
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": origin,  # its clients add /v1
            "ANTHROPIC_API_KEY": self.api_key,
        }
        self.failed = asyncio.Event()  # set when a call fails by no fault of the agent's
        self.failure: Exception | None = None
        self.refusal: str | None = None  # the last error that the agent was given
        self.max_tokens = session.group.max_tokens
        self.bodies = BodyParser()
        self._session = session
        self._max_calls = max_calls
        self._conversations = Conversations(session, response_template)
        self._apis: dict[type[Api], Any] = {}
        self._samplings: dict[asyncio.Task[Answer], Sampling] = {}  # those that are under way, or have sampled
        self._is_out_of_calls = False
        self._is_context_full = False  # in the latest call
        self._is_closed = False

    @property
    def calls(self) -> int:
        """How many replies were sampled."""
        return len(self._conversations.exchanges)

    @property
    def messages(self) -> list[Message]:
        """The conversation that the last reply ends."""
        return self._conversations.exchanges[-1].reply.messages

    @property
    def replies(self) -> list[Message]:
        """That conversation from the model's first reply in it."""
        first = self._conversations.exchanges[-1]
        while first.parent:
            first = first.parent
        return self.messages[first.index :]

    @property
    def completion(self) -> str:
        """The last reply, as rewards read it."""
        return self._conversations.exchanges[-1].reply.completion

    @property
    def branches(self) -> list[list[Message]]:
        """The conversation of each reply that no other went on from, in the order in which they began."""
        paths: dict[object, tuple[int, ...]] = {None: ()}  # the numbers of the calls that lead to each
        exchanges = self._conversations.exchanges
        for number, each in enumerate(exchanges):
            paths[each] = (*paths[each.parent], number)
        continued = {each.parent for each in exchanges}
        return [each.reply.messages for each in sorted(exchanges, key=paths.__getitem__) if each not in continued]

    @property
    def stop_reason(self) -> StopReason:
        """The limit that the agent ran into, or else why its last reply ended."""
        if self._is_out_of_calls:
            return StopReason.MAX_TURNS
        if self._is_context_full:
            return StopReason.MAX_EPISODE_TOKENS
        return self._conversations.exchanges[-1].reply.stop_reason if self.calls else StopReason.END

    def api(self, kind: type[A]) -> A:
        """The episode's own reader and writer of an API."""
        if kind not in self._apis:
            self._apis[kind] = kind()
        return self._apis[kind]

    def sample(self, api: Api, call: ModelCall, digest: bytes, is_retry: bool) -> Sampling:
        """Starts a reply, unless the request is a retry: it says so, or its first client hung up.

        An equal request that is neither asks for another sample.
        """
        self.require_open()
        earlier = [each for each in self._samplings.values() if each.digest == digest]
        for each in earlier:
            if each.is_abandoned:
                each.is_abandoned = False
                return each
        if is_retry and earlier:
            return earlier[-1]
        if len(self._samplings) >= self._max_calls:
            self._is_out_of_calls = True
            # Agents try again after a 400 or a 429, but give up on this.
            raise Refusal(f"this episode has made all its {self._max_calls} calls.", status=403, code="max_calls")
        task = asyncio.create_task(self._answer(api, call))
        self._samplings[task] = Sampling(task, digest)
        return self._samplings[task]

    async def count_tokens(self, call: ModelCall) -> int:
        try:
            return await self._conversations.count_tokens(call)
        except ContextFull as full:
            return full.length
        except UserError as error:
            raise Refusal(str(error)) from None

    def require_open(self) -> None:
        if self._is_closed:
            raise Refusal("this key's episode has ended.", status=401, code="invalid_api_key")
        if self.failure:
            raise Refusal("the model has failed, and this episode is over.", status=500)

    def fail(self, error: Exception) -> Refusal:
        """Fails the episode, whatever its agent makes of the error that this returns."""
        if not isinstance(error, GroupFailed | WorkerLost):
            log.error("The endpoint failed in a call.", exc_info=error)
            error = GroupFailed(f"the endpoint failed in a call: {first_line(error)}")
        self.failure = self.failure or error
        self.failed.set()
        return Refusal("the model has failed, and this episode is over.", status=500)

    async def close(self) -> None:
        """Cancels the calls under way, which then record nothing."""
        self._is_closed = True
        tasks = list(self._samplings)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._session.stats.spread("turns", self.calls)
        if any(each.tools for each in self._conversations.exchanges):
            self._session.stats.spread("tool_calls", self._conversations.tool_calls)

    async def _answer(self, api: Api, call: ModelCall) -> Answer:
        try:
            answer = await self._conversations.answer(call)
        except ContextFull as full:
            self._forget_call()
            self._is_context_full = True
            raise api.context_full(full.length, full.limit) from None
        except UserError as error:
            self._forget_call()
            raise Refusal(str(error)) from None
        except Refusal:
            self._forget_call()
            raise
        except Exception as error:
            raise self.fail(error) from None
        self._is_context_full = False
        return answer

    def _forget_call(self) -> None:
        """The running task has sampled nothing, so it does not count as a call."""
        task = asyncio.current_task()
        assert task
        del self._samplings[task]
