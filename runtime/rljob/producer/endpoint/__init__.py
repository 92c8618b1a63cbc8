"""The HTTP endpoint through which an outside agent calls the policy, in OpenAI's and Anthropic's APIs."""

from rljob.producer.endpoint.episode import ServedEpisode
from rljob.producer.endpoint.server import Endpoint

__all__ = ["Endpoint", "ServedEpisode"]
