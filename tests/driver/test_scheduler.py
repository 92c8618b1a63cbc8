import random
from collections import Counter
from contextlib import ExitStack
from functools import cache

import pytest

from rljob.core.batching import LOSS_WEIGHTS
from rljob.core.episode import LOSS_MASK, VERSIONS, Group, SamplingParams, Task
from rljob.core.staleness import without_stale_tokens
from rljob.driver.buffer import Buffer, Ledger, LedgerState, passes
from rljob.driver.evaluation import Evaluation
from rljob.driver.metrics import step_stats
from rljob.driver.scheduler import FIRST_WAVE, Generate, Load, Scheduler
from rljob.driver.train_step import plan_step
from rljob.errors import GroupFailed, UserError, WorkerLost
from rljob.stats.summary import Stats
from rljob.weights.format import WeightShard
from rljob.weights.store import BASE_MODEL, Version, WeightStore
from rljob_api.algorithm import Filter
from support.simulated_workers import group_of, prompt_at
from support.tiny import make_spec

ROWS = 7
EVAL_SETS = {"test": [prompt_at(row, source="test") for row in range(3)]}


@cache
def job(size=2, staleness=1, steps=50, epochs=None, when_stale="wait"):
    return make_spec(
        training={"steps": None if epochs else steps, "epochs": epochs, "promptsPerStep": size},
        rollout={"maxStaleness": staleness, "samplesPerPrompt": 2, "whenStale": when_stale},
        algorithm={"filter": {"above": 0, "below": 1}},
    )


def at(step):
    return Version(0, step)


def buffer_of(spec, version, ledger_state):
    ledger = Ledger(ledger_state, spec.training.epochs and spec.training.epochs * ROWS)
    return Buffer(spec, lambda position: prompt_at(position, ROWS), ledger, version)


def scheduler_of(spec, producers=(), version=0, ledger_state=None):
    scheduler = Scheduler()
    scheduler.begin(buffer_of(spec, version, ledger_state or LedgerState()), at(version))
    for name in producers:
        scheduler.join(name)
    return scheduler


@cache
def any_group(samples, versions, rewards):
    return group_of(Task(prompt_at(0), samples, SamplingParams(8, 1), 0), versions, rewards)


def result_of(ticket, versions, rewards=(0, 1)):
    """Its episodes are shared with other results, since making them would take longer than scheduling."""
    model = any_group(ticket.task.samples, tuple(versions), rewards)
    return Group(ticket.task.prompt, model.prompt_tokens, model.episodes)


class World:
    """Plays producers, consumers and a driver, one random event at a time, and checks what the scheduler promises."""

    def __init__(self, seed, when_stale):
        self.random = dice = random.Random(seed)
        self.masks = when_stale == "mask"
        self.bound = dice.choice([1, 1, 2, 4] if self.masks else [0, 0, 1, 1, 2, 4])
        epochs = dice.choice([None, 1, 3])
        self.spec = job(dice.randint(1, 4), self.bound, dice.randint(1, 8), epochs, when_stale)
        self.lockstep = self.bound == 0 and dice.random() < 0.5
        self.mishaps = dice.choice([0, 3, 12])
        self.names = (f"producer {number}" for number in range(1000))
        self.checkpoint = (0, LedgerState(), [])
        self.met = Counter()  # the rare cases
        self.resume()

    def resume(self):
        """A new attempt."""
        self.scheduler, self.versions, self.generation = Scheduler(self.lockstep), WeightStore(), ExitStack()
        self.holds, self.loads, self.stale_results = {}, {}, []
        self.running = {}
        for _ in range(self.random.randint(1, 3)):
            self.join()
        self.roll_back()

    def roll_back(self):
        """New trainers, and the same producers."""
        self.generation.close()
        self.generation.enter_context(self.versions.generation())
        self.generation.callback(self.scheduler.end)
        self.step, self.ledger_state, entries = self.checkpoint
        self.first_step, self.entries, self.unpublished = self.step, list(entries), [self.step]
        self.stale_results += [(name, ticket) for ticket, (name, _) in self.running.items()]
        self.running, self.training = {}, None
        buffer = buffer_of(self.spec, self.step, self.ledger_state)
        self.ledger = buffer.ledger
        self.scheduler.begin(buffer, self.versions.version_at(self.step))
        self.evaluate()

    def run(self):
        while not self.scheduler.buffer.finished or self.training or self.scheduler.evaluation:
            self.obey()
            if not self.training and (step := self.scheduler.buffer.take_step()):
                self.training = step
                continue
            if self.masks and not self.training and not self.scheduler.buffer.finished:
                assert len(self.scheduler.buffer._ready) < self.spec.training.prompts_per_step, "a step is held up"
            events = [self.deliver] * bool(self.running) * 3 + [self.load] * bool(self.loads)
            events += [self.publish] * bool(self.unpublished) + [self.train] * bool(self.training)
            events += [self.join] * (not self.holds)
            assert events or self.scheduler.buffer.finished, "deadlock"
            if self.mishaps and self.random.random() < 0.1:
                self.mishaps -= 1
                events = [self.join, self.lose, self.lose, self.resume, self.roll_back, self.repeat]
            if events:
                self.random.choice(events)()
        return self.entries + self.ledger.freeze()[0]

    def obey(self):
        for order in self.scheduler.orders():
            if isinstance(order, Load):
                assert order.producer not in self.loads and order.held == self.holds[order.producer]
                self.loads[order.producer] = (order.version, self.versions.route(order.held, order.version))
            else:
                held = self.holds[order.producer]
                assert held == self.versions.version_at(held.step), "work for the weights of an earlier generation"
                self.running |= {ticket: (order.producer, [held.step]) for ticket in order.tickets}

    def join(self):
        name = next(self.names)
        self.holds[name] = BASE_MODEL
        self.scheduler.join(name)

    def lose(self):
        if self.holds:
            name = self.random.choice(list(self.holds))
            del self.holds[name]
            self.loads.pop(name, None)
            self.stale_results += [(name, ticket) for ticket, (owner, _) in self.running.items() if owner == name]
            self.running = {ticket: state for ticket, state in self.running.items() if state[0] != name}
            self.scheduler.leave(name, WorkerLost("died"))

    def load(self):
        name = self.random.choice(list(self.loads))
        version, route = self.loads.pop(name)
        held = self.holds[name] if self.holds[name].step else None
        for chunk, whole in route:
            assert whole or held == (chunk.generation, chunk.step - 1), "a delta on the wrong base"
            held = chunk
        assert held == version
        self.holds[name] = version
        for owner, seen in self.running.values():
            seen += [version.step] * (owner == name)
        self.scheduler.loaded(name)

    def deliver(self):
        tickets = list(self.running)
        slowness = [1e4 if self.masks and ticket.position % 5 == 1 else 1 for ticket in tickets]
        (ticket,) = self.random.choices(tickets, [1 / each for each in slowness])
        name, seen = self.running.pop(ticket)
        luck = self.random.random()
        seen = seen[self.random.randrange(len(seen)) :] if luck > 0.8 else seen  # it stood in the engine's queue
        seen = seen[:1] if self.masks and 0.3 < luck < 0.4 else seen  # its reward was slow
        result = GroupFailed("no") if luck < 0.15 else result_of(ticket, seen, (0,) if luck < 0.3 else (0, 1))
        self.scheduler.finish(name, ticket, result)
        self.stale_results.append((name, ticket))

    def repeat(self):
        for name, ticket in self.stale_results:
            self.scheduler.finish(name, ticket, result_of(ticket, [ticket.version]))

    def train(self):
        step, self.training = self.training, None
        assert step.number == self.step + 1 <= step.total
        for group in step.groups:
            trained = without_stale_tokens(group, self.spec.oldest_version(step.number))
            assert self.masks or trained is group
            for episode in trained.episodes:
                is_in_bound = [0 <= self.step - version <= self.bound for version in episode.column(VERSIONS)]
                assert episode.column(LOSS_MASK).tolist() == is_in_bound and any(is_in_bound)
            self.met["masked"] += trained is not group
        self.met.update(stale=len(step.stale), displaced=step.displaced)
        short = len(step.groups) < self.spec.training.prompts_per_step
        assert step.groups and (not short or (self.spec.training.epochs and self.scheduler.buffer.finished))
        self.step, self.ledger_state = step.number, step.ledger_state
        self.entries += step.entries
        self.unpublished.append(step.number)
        self.evaluate()
        if self.random.random() < 0.5:
            self.checkpoint = (self.step, self.ledger_state, list(self.entries))

    def evaluate(self):
        if not self.scheduler.evaluation and self.random.random() < 0.4:
            self.scheduler.evaluate(Evaluation(self.spec, EVAL_SETS, self.step))  # which checks its tokens' versions

    def publish(self):
        version = self.unpublished.pop(0)
        whole = version == self.first_step or self.random.random() < 0.3
        evaluation = self.scheduler.evaluation
        self.versions.pinned = evaluation and evaluation.version
        chunk = (self.versions.version_at(version), whole)
        self.scheduler.published(self.versions.add(version, [WeightShard([chunk], 10 if whole else 3, whole)]))


@pytest.mark.parametrize(("when_stale", "seeds"), [("wait", 2000), ("mask", 600)])
def test_any_schedule_keeps_the_bound_ends_and_settles_each_prompt_once(monkeypatch, when_stale, seeds):
    monkeypatch.setattr("rljob.driver.eval_results.evaluation_stats", lambda group: Stats())  # slow, and unread
    completed = 0
    met = Counter()
    for seed in range(seeds):
        world = World(seed, when_stale)
        try:
            entries = world.run()
        except UserError as error:
            assert world.step == 0 and world.spec.training.epochs, (seed, error)  # no row at all was usable
            continue
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        settled = sorted(entry.epoch * ROWS + entry.row for entry in entries)
        if epochs := world.spec.training.epochs:
            assert settled == list(range(epochs * ROWS)), seed
        else:
            assert sorted([*settled, *world.ledger_state.unsettled]) == list(range(world.ledger_state.cursor)), seed
            trained = sum(entry.outcome == "trained" for entry in entries)
            assert trained == world.spec.training.steps * world.spec.training.prompts_per_step, seed
        completed += 1
        met += world.met
    assert completed > 0.975 * seeds
    assert met.keys() == ({"masked", "stale", "displaced"} if when_stale == "mask" else set())


def tickets_of(orders):
    return [(order.producer, ticket) for order in orders if isinstance(order, Generate) for ticket in order.tickets]


def deliver(scheduler, tickets, rewards=(0, 1)):
    for name, ticket in tickets:
        scheduler.finish(name, ticket, result_of(ticket, [ticket.version], rewards))


def test_a_step_waits_for_a_slow_group_at_its_last_version():
    scheduler = scheduler_of(job(size=1, staleness=1), ["a"])
    slow, quick = tickets_of(scheduler.orders())
    deliver(scheduler, [quick])
    assert scheduler.buffer.take_step().groups[0].prompt.row == 1
    scheduler.published(at(1))
    scheduler.orders()
    scheduler.loaded("a")
    deliver(scheduler, tickets_of(scheduler.orders()))
    assert scheduler.buffer.take_step() is None
    deliver(scheduler, [slow])
    assert scheduler.buffer.take_step().groups[0].prompt.row == 0


def advance(scheduler, step):
    """Publishes a version, has the only producer load it, and returns the tickets that it then gets."""
    scheduler.published(at(step))
    tickets = tickets_of(scheduler.orders())
    scheduler.loaded("a")
    return tickets + tickets_of(scheduler.orders())


def test_with_masking_no_step_waits_for_slow_groups_however_many_have_piled_up():
    scheduler = scheduler_of(job(size=2, steps=12, when_stale="mask"), ["a"])
    tickets = tickets_of(scheduler.orders())
    for step in range(1, 13):
        deliver(scheduler, [entry for entry in tickets if entry[1].position % 4 != 3])  # the others never end
        assert scheduler.buffer.take_step().number == step
        tickets = advance(scheduler, step)
    assert scheduler.buffer.finished and scheduler.buffer.running > 4 and not tickets


def test_a_late_group_goes_first_and_trains_on_its_new_tokens_and_the_one_that_it_displaces_is_made_again():
    spec = job(size=1, when_stale="mask")
    buffer = buffer_of(spec, 0, LedgerState())
    slow = buffer.admit(0)
    for version in (0, 0, 1, 2):
        quick = buffer.admit(version)
        buffer.accept(quick, result_of(quick, [version]))
        if version < 2:
            assert buffer.take_step().groups[0].prompt.row == quick.position
    buffer.accept(slow, result_of(slow, [0, 1, 2, 2, 3]))
    step = buffer.take_step()
    assert (step.number, step.groups[0].prompt.row, buffer.admit(3).position) == (4, 0, quick.position)
    stats = step_stats(step, spec).flatten()
    assert [stats[key] for key in ("tokens/stale", "staleness/max", "groups/displaced", "length/avg")] == [4, 1, 1, 5]
    trajectories, _ = plan_step(step.groups, spec, {}, 4, 50, None, Stats(), spec.oldest_version(4))
    for trajectory in trajectories:
        assert trajectory.nodes[0].columns[LOSS_MASK].tolist() == [False, False, True, True, True]
        assert (trajectory.length, trajectory.constants[LOSS_WEIGHTS]) == (3, pytest.approx(1 / 6))


def test_a_resumed_run_admits_no_more_than_a_new_one_and_only_on_its_own_weights():
    scheduler = scheduler_of(job(size=2, staleness=1), ["a"], version=30, ledger_state=LedgerState(63, (58, 61)))
    assert scheduler.orders() == []
    scheduler.published(at(30))
    assert scheduler.orders() == [Load("a", at(0), at(30))]
    scheduler.loaded("a")
    assert [ticket.position for _, ticket in tickets_of(scheduler.orders())] == [58, 61, 63, 64]


def test_a_prompt_that_always_fails_gets_three_tries_with_new_seeds_and_frees_its_slot():
    scheduler = scheduler_of(job(size=1, staleness=0), ["a"])
    tries = []
    for _ in range(3):
        [(name, ticket)] = tickets_of(scheduler.orders())
        scheduler.finish(name, ticket, GroupFailed("too long"))
        tries.append((ticket.position, ticket.task.seed))
    deliver(scheduler, tickets_of(scheduler.orders()))
    assert len(set(tries)) == 3 and {position for position, _ in tries} == {0}
    assert [(entry.row, entry.outcome) for entry in scheduler.buffer.take_step().entries] == [
        (0, "failed"),
        (1, "trained"),
    ]


def test_the_first_producer_to_load_leaves_work_for_the_others():
    scheduler = scheduler_of(job(size=9, staleness=0), "abc", version=1)
    scheduler.published(at(1))
    scheduler.orders()
    counts = Counter()
    for name in "abc":
        scheduler.loaded(name)
        counts.update(name for name, _ in tickets_of(scheduler.orders()))
    assert counts == {"a": 3, "b": 3, "c": 3}


def test_new_work_goes_to_the_producer_with_the_least_outstanding():
    scheduler = scheduler_of(job(size=6, staleness=0), "ab")
    tickets = tickets_of(scheduler.orders())
    deliver(scheduler, [entry for entry in tickets if entry[0] == "b"][:2], rewards=(0,))
    assert [name for name, _ in tickets_of(scheduler.orders())] == ["b", "b"]


def test_many_producers_load_in_waves_that_double():
    scheduler = scheduler_of(job(), [str(number) for number in range(64)], version=1)
    scheduler.published(at(1))
    waves = []
    while loads := [order for order in scheduler.orders() if isinstance(order, Load)]:
        waves.append(len(loads))
        for load in loads:
            scheduler.loaded(load.producer)
    assert waves == [FIRST_WAVE, 4, 8, 16, 32]


def test_training_goes_on_while_one_producer_stays_behind_to_evaluate():
    spec = job(size=1, staleness=0)
    scheduler = scheduler_of(spec, "ab")
    scheduler.evaluate(Evaluation(spec, EVAL_SETS, 0))
    for step in range(1, 5):
        deliver(scheduler, [entry for entry in tickets_of(scheduler.orders()) if entry[0] == "b"])
        assert scheduler.buffer.take_step().number == step
        scheduler.published(at(step))
        assert scheduler.orders() == [Load("b", at(step - 1), at(step))]
        scheduler.loaded("b")
    assert scheduler.evaluation.running == 3


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, UserError, r"algorithm.filter dropped 200 groups in a row"),
        (GroupFailed("rewards[0] raised KeyError"), UserError, r"17 prompts in a row failed .* raised KeyError"),
        (WorkerLost("producer 9 died"), RuntimeError, r"producer 9 died"),
    ],
)
def test_a_run_in_which_nothing_is_usable_fails_with_the_cause(result, error, message):
    scheduler = scheduler_of(job(size=1, staleness=0), ["a"])
    with pytest.raises(error, match=message):
        for _ in range(1000):
            [(name, ticket)] = tickets_of(scheduler.orders())
            scheduler.finish(name, ticket, result or result_of(ticket, [0], (1,)))
            scheduler.buffer.take_step()


@pytest.mark.parametrize(
    ("rewards", "rule", "kept"),
    [
        ((0, 1, 1), {"above": 0, "below": 1}, True),
        ((1, 1, 1), {"above": 0, "below": 1}, False),
        ((0, 0, 0), {"above": 0}, False),
        ((0.1, 0.1, 0.1), {"above": 0.1}, False),
        ((0, 0, 0), {"reward": "exact", "below": 1}, True),
        ((1, 1, 1), {"reward": "for-another-source", "below": 1}, True),
    ],
)
def test_the_filter(rewards, rule, kept):
    task = Evaluation(make_spec(evaluation={"samplesPerPrompt": 3}), EVAL_SETS, 0).admit(0).task
    assert passes(group_of(task, [0], rewards), Filter.model_validate(rule)) == kept
