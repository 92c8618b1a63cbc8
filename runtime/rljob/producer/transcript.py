"""An episode as it was played, by the built-in loop or by a program, and before it is scored."""

from dataclasses import dataclass, field

from rljob.core.episode import Branch, Message, StopReason
from rljob.rewards.functions import RewardResult


@dataclass(frozen=True)
class Transcript:
    """What rewards and logs read of an episode. Its tokens are in its session."""

    messages: list[Message]  # the conversation of the last reply
    replies: list[Message]  # those of them that follow the prompt
    completion: str  # the last reply
    stop_reason: StopReason
    environment_reward: float | None = None
    program_result: RewardResult | None = None
    branches: list[Branch] = field(default_factory=list)
