"""The preflight's checks of containers: that every row can have one, and that a first one starts."""

import logging
import os

from rljob.containers.episode import Containers
from rljob.containers.handle import ContainerFailed
from rljob.containers.settings import settings_for
from rljob.core.episode import Prompt
from rljob.data.dataset import Datasets
from rljob.data.listing import listed
from rljob.errors import UserError
from rljob.processes.pool import run_to_end
from rljob.redaction import redact
from rljob.rewards.checks import takes_container
from rljob.rewards.harbor import task_and_env
from rljob.rewards.settings import arguments_of
from rljob_api.agent import Agent
from rljob_api.container import SERVICE_ENV, AgentContainer
from rljob_api.job import Spec

log = logging.getLogger(__name__)


def check_containers(spec: Spec, data: Datasets, has_begun: bool) -> None:
    """Raises UserError. In a run that `has_begun`, a container that does not start is taken for an outage."""
    sources = {source.name: source for source in data.train.sources if not spec.is_supervised} | dict(data.eval)
    agents = spec.data.agents(spec.agent)
    fields = spec.data.agent_fields(spec.agent)
    tried: list[Agent] = []
    for name, prompts in sources.items():
        agent = agents[name]
        field = f"{fields[name]}.container"
        rewards = {f"rewards[{index}]": each for index, each in enumerate(spec.rewards) if each.applies_to(name)}
        if not agent.container:
            if asking := next((place for place, reward in rewards.items() if takes_container(reward, place)), None):
                raise UserError(f"{asking} needs a container, but {name} has no {field}. Set it, if only to {{}}.")
            continue
        verifiers = {place: arguments_of(each, place) for place, each in rewards.items() if each.type == "harbor"}
        if len(verifiers) > 1:
            raise UserError(f"{' and '.join(verifiers)} would both run the tests of {name} in one container. Keep one.")
        refusals = {}
        for prompt in prompts:
            try:
                settings = settings_for(agent.container, prompt.fields, field)
                if not settings.image and os.environ.get(SERVICE_ENV):
                    raise UserError(
                        f"{redact(settings.build[0])} has only a Dockerfile, and no image is built on Kubernetes. "
                        f"Push its image, and name that in the task's docker_image or with {field}.imageField."
                    )
                for place, args in verifiers.items():
                    task_and_env(prompt.fields, args["env"], place)
            except UserError as error:
                refusals[str(prompt.fields.get("task", f"row {prompt.row}"))] = f"Row {prompt.row} of {name}: {error}"
        if refusals:
            first, *others = refusals
            raise UserError(refusals[first] + (f" Also refused: {listed(others)}." if others else ""))
        if agent not in tried:
            tried.append(agent)
            run_to_end(_try(agent.container, field, prompts[0], has_begun))


async def _try(spec: AgentContainer, field: str, prompt: Prompt, has_begun: bool) -> None:
    containers = Containers(spec, field)
    try:
        async with containers.open(prompt.fields) as container:
            if (await container.exec_async("command -v tar")).exit_code:
                log.warning("%s: the image has no tar, so no folder can be copied in, such as a task's tests.", field)
            await container.stop_commands()
    except ContainerFailed as error:
        message = redact(f"{field}, tried on row {prompt.row} of {prompt.source}: {str(error).rstrip('.')}.")
        if error.is_lasting and not has_begun:
            raise UserError(message) from None
        log.warning("%s If that goes on, the run will end.", message)
    finally:
        await containers.aclose()
