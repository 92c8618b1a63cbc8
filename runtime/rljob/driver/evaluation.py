"""One evaluation's work: every prompt of every set, on one exact version."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from rljob.core.episode import Group, Prompt, Task
from rljob.driver.buffer import TRIES, Ticket, task_seed
from rljob.driver.measures import evaluation_stats
from rljob.stats.summary import Stats
from rljob_api.job import Spec


class Evaluation:
    """One evaluation, as `Work` for the scheduler: every prompt of every set, on one exact version."""

    def __init__(self, spec: Spec, sets: Mapping[str, Sequence[Prompt]], version: int) -> None:
        self.version = version
        self.stats = Stats()
        self.last_error: Exception | None = None
        self.samples: dict[int, Group] = {}  # the first few groups of each set, by position, for `episodes/`
        self._spec = spec
        self._sets = sets
        self._rows = [(name, index) for name, prompts in sets.items() for index in range(len(prompts))]
        self._waiting = deque(range(len(self._rows)))
        self.running = 0
        self._failures: Counter[int] = Counter()

    @property
    def finished(self) -> bool:
        return not self._waiting and not self.running

    def room(self, version: int) -> int:
        return len(self._waiting) if version == self.version else 0

    def admit(self, version: int) -> Ticket:
        position = self._waiting.popleft()
        self.running += 1
        name, index = self._rows[position]
        settings = self._spec.evaluation
        seed = task_seed(self._spec.training.seed, position, self._failures[position], 1)
        task = Task(self._sets[name][index], settings.samples_per_prompt, settings.temperature, seed)
        return Ticket(position, task, version)

    def accept(self, ticket: Ticket, group: Group) -> None:
        if group.versions != {self.version}:
            raise RuntimeError(f"The evaluation of version {self.version} was given tokens of another.")
        self.running -= 1
        name, index = self._rows[ticket.position]
        self.stats.merge(evaluation_stats(group), prefix=f"eval/{name}/")
        if index * len(group.episodes) < self._spec.tracking.episodes.limit:
            self.samples[ticket.position] = group

    def fail(self, ticket: Ticket, error: Exception) -> None:
        self.running -= 1
        self.last_error = error
        self._failures[ticket.position] += 1
        if self._failures[ticket.position] < TRIES:
            self._waiting.append(ticket.position)
        else:
            self.stats.total(f"eval/{self._rows[ticket.position][0]}/groups/failed", 1)
