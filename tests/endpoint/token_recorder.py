"""As a run's `sitecustomize`, records each token that an engine samples and each that the trainer gets a loss for.

A line has the token and a digest of all before it. Other environments' Pythons load this too, so it imports little.
"""

import hashlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def record(kind, tokens, places):
    lines = [f"{tokens[place]} {hashlib.sha256(str(tokens[:place]).encode()).hexdigest()}\n" for place in places]
    with Path(__file__).with_name(f"{kind}-{os.getpid()}").open("a") as file:
        file.writelines(lines)


def watch_engine(module):
    start = module.Producer.__init__

    def watched_start(self, spec, engine, *others, **named):
        generate = engine.generate

        async def watched(request):
            completion = await generate(request)
            tokens = [*request.tokens, *completion.tokens]
            record("sampled", tokens, range(len(request.tokens), len(tokens)))
            return completion

        engine.generate = watched
        start(self, spec, engine, *others, **named)

    module.Producer.__init__ = watched_start


def watch_trainer(module):
    from rljob.core.episode import LOSS_MASK, ROOT

    begin = module.Trainer._begin

    def watched(self, batch):
        for tree in (
            tree for each in batch.minibatches for pack in each.trainable + each.forward_only for tree in pack
        ):
            for trajectory in tree.trajectories:
                paths = {ROOT: tree.prompt.tolist()}
                for index, node in enumerate(trajectory.nodes):
                    paths[index] = paths[node.parent] + node.tokens.tolist()
                    record("trained", paths[index], len(paths[node.parent]) + node.columns[LOSS_MASK].nonzero()[0])
        return begin(self, batch)

    module.Trainer._begin = watched


WATCHERS = {"rljob.producer.producer": watch_engine, "rljob.consumer.trainer": watch_trainer}


class WatchingFinder:
    """Changes those modules as they are imported."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in WATCHERS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_watch(module):
            execute(module)
            WATCHERS[name](module)

        spec.loader.exec_module = execute_and_watch
        return spec


sys.meta_path.insert(0, WatchingFinder)
