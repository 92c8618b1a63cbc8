"""Runs trainers in real process groups.

Ranks are forked from one server, so torch is imported only once, and they go on to the next trainer, as in a sweep.
"""

import asyncio
import atexit
import gc
import math
import multiprocessing
import os
import pickle
import resource
import tempfile
import threading
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode
from transformers.core_model_loading import Interleave, WeightConverter

from rljob import usercode
from rljob.consumer.checkpoint import SavedShards
from rljob.consumer.parallel.dims import local_shard
from rljob.consumer.self_check import packing_unsupported_reason
from rljob.consumer.trainer import Trainer
from rljob.consumer.vision import ImageEncoder
from rljob.core.colocation import TrainerState
from rljob.core.episode import ROOT, Group, Prompt
from rljob.core.roles import trainer_roles
from rljob.driver.train_step import train_step
from rljob.models import attention
from rljob.models.images import Album, Images
from rljob.models.weight_files import WeightFiles
from rljob.stats.summary import Stats
from rljob.weights.format import box_at
from rljob.weights.sender import WeightSender
from rljob_api.model import Model
from rljob_api.roles import CONSUMER, VISION
from support.episodes import episode_of, node_of, train_here
from support.tiny_vision import noise
from support.weight_versions import put_copy

_FORKS = multiprocessing.get_context("forkserver")
_FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "mixtral", "idefics3", "llava", "clip"]
_PROCESSORS = ["auto.processing_auto", "idefics3.processing_idefics3", "idefics3.image_processing_idefics3"]
_MODELS = [*_PROCESSORS, *(f"{name}.modeling_{name}" for name in _FAMILIES)]
# Each rank runs the main script again, which is pytest's.
_FORKS.set_forkserver_preload(
    ["pytest", "rljob.consumer.trainer", *(f"transformers.models.{name}" for name in _MODELS)]
)
_idle = []


def make_groups(seed=0, count=4, samples=4, vocabulary=258):
    """Random groups with what is awkward: one-token episodes, tool tokens, stale tokens and equal rewards."""
    random = np.random.default_rng(seed)
    groups = []
    for row in range(count):
        episodes = []
        for index in range(samples):
            length = 1 if (row, index) == (0, 0) else int(random.integers(2, 20))
            sampled = np.append(True, random.random(length - 1) < 0.8)
            logprobs = np.where(sampled, random.normal(-5.6, 0.6, length), 0).astype(np.float32)
            tokens = random.integers(vocabulary, size=length, dtype=np.int32)
            reward = 0.2 if row == 1 else float(random.random())
            episodes.append(episode_of(tokens, logprobs, sampled - 1, reward=reward))
        prompt = random.integers(vocabulary, size=random.integers(1, 16), dtype=np.int32)
        groups.append(Group(Prompt("train", row, [], None, {}), prompt, episodes))
    return groups


def with_trees(groups, vocabulary=258):
    """The groups, with each last episode grown into a tree of depth three.

    It has a chain, forks, a second node below the prompt, children that do not follow their parents, a leaf of one
    token, and nodes with nothing to train on, both inside and as a leaf.
    """
    random = np.random.default_rng(0)
    shape = [(0, 4, 0.8), (1, 3, 1), (0, 2, 0), (ROOT, 3, 1), (1, 1, 1), (3, 4, 1), (4, 2, 1), (4, 2, 0), (7, 2, 1)]
    for group in groups:
        for parent, length, share in shape:
            sampled = random.random(length) < share
            logprobs = np.where(sampled, random.normal(-5.6, 0.6, length), 0)
            tokens = random.integers(vocabulary, size=length)
            group.episodes[-1].nodes.append(node_of(tokens, logprobs, sampled - 1, parent))
    return groups


def with_images(groups, folder):
    """The groups with none, one and two images in turn in their prompts.

    The first and third also have images in their nodes: one of the node's own, and one that all its turns show again.
    """
    processor = Images(Model(name=folder))

    def shown(album, *files):
        tokens = album.tokens_in([album.content(files)])
        return np.int32([token for each in tokens for token in (*each, 7)])

    for index, group in enumerate(groups):
        album, repeated = Album(processor), noise(index, 12, 22)
        tokens = shown(album, *[noise(index, 30, 14), noise(index, 12, 12)][: index % 3])
        group.prompt_tokens = np.insert(group.prompt_tokens, 1, tokens)
        for number, node in enumerate(group.episodes[-1].nodes[:4] if index in (0, 2) else ()):
            tokens = shown(album, noise(index, 22, 8) if number == 2 else repeated)
            node.tokens = np.insert(node.tokens, 1, tokens)
            node.columns = {name: np.insert(each, 1, [0] * len(tokens)) for name, each in node.columns.items()}
        group.images = album.pictures
    return groups


class _Processes:
    """Ranks in a process group of their own, unless they are to be `alone`."""

    def __init__(self, size, device, alone):
        self.kind, self._folder = (size, device, alone), tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        self.in_step = True  # none may be left in a collective
        for rank in range(size):
            ours, theirs = _FORKS.Pipe()
            arguments = rank, *self.kind, self._folder.name, dict(os.environ), theirs
            self._processes.append(_FORKS.Process(target=_rank, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def each(self, action, arguments):
        self.in_step = False
        for pipe, own in zip(self._pipes, arguments, strict=True):
            pipe.send_bytes(pickle.dumps((action, own)))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            for pipe in wait(waiting):
                results[pipe], error = pickle.loads(pipe.recv_bytes())
                if error:
                    raise error
        self.in_step = True
        return tuple(results[pipe] for pipe in self._pipes)

    def end(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


@atexit.register
def end_idle_ranks():
    while _idle:
        _idle.pop().end()


class Pods:
    """One role's ranks."""

    def __init__(self, spec, role=CONSUMER, device="cpu"):
        self._size = spec.worker_roles[role].ranks
        self._start, kind = (spec, role, dict(os.environ)), (self._size, device, role == VISION)
        self._reusable = device == "cpu"  # tests on a GPU count its memory
        if found := next((each for each in reversed(_idle) if each.kind == kind), None):
            _idle.remove(found)
        self._ranks = found or _Processes(*kind)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._ranks.in_step and self._reusable:
            _idle.append(self._ranks)
        else:
            self._ranks.end()

    def all(self, action, *arguments):
        """Every rank's `action(trainer, *arguments)`."""
        return self._each(action, [arguments] * self._size)

    async def forward(self, batches):
        return await asyncio.to_thread(self._each, Trainer.forward, [(batch,) for batch in batches])

    async def train(self, batches):
        return await asyncio.to_thread(self._each, Trainer.train, [(batch,) for batch in batches])

    async def encode(self, files):
        return await asyncio.to_thread(self._each, _encode, [(own,) for own in files])

    def _each(self, action, arguments):
        start, self._start = self._start, None
        if start:
            self._ranks.each(_start, [start] * self._size)
        return self._ranks.each(action, arguments)


def run(spec, *actions, device="cpu"):
    """Builds a trainer on each rank and calls `action(trainer, *arguments)` for each (action, *arguments).

    Returns, for each action, every rank's result.
    """
    with Pods(spec, device=device) as pods:
        return [pods.all(*action) for action in actions]


@contextmanager
def all_roles(spec, device="cpu"):
    """Each role's pods, by its name."""
    roles = [*trainer_roles(spec), *spec.worker_roles.keys() & {VISION}]
    with ExitStack() as stack:
        yield {role: stack.enter_context(Pods(spec, role, device)) for role in roles}


def step(spec, workers, groups, number=1, run_url=None):
    encoders = workers.get(VISION, workers[CONSUMER])
    return merged([asyncio.run(train_step(groups, spec, workers, encoders, number, 10, run_url))])


def _rank(rank, size, device, alone, folder, environment, pipe):
    gc.freeze()  # or the collector would copy every page that the server shares
    os.environ.update(environment)
    torch.set_num_threads(1)
    place, worker = torch.device(device, rank) if device == "cuda" else torch.device(device), None
    if device == "cuda":
        torch.cuda.set_device(place)
    if not alone:
        backend = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}[device]  # as in a job
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), size, rank)
    while True:
        action, arguments = pickle.loads(pipe.recv_bytes())
        try:
            if action is _start:
                worker, result = _start(place, *arguments), None
            else:
                result = action(worker, *arguments)
            pipe.send_bytes(pickle.dumps((result, None)))
        except Exception as error:
            error.add_note(f"On rank {rank} of {size}:\n{traceback.format_exc()}")
            pipe.send_bytes(pickle.dumps((None, error)))


def _start(place, spec, role, environment):
    os.environ.update(environment)
    return ImageEncoder(spec, place) if role == VISION else Trainer(spec, place, role)


def _encode(worker, files):
    return worker.encode(files)


def train(trainer, groups, step=1):
    return asyncio.run(train_here(trainer, groups, step, 10))


def merged(all_stats):
    """Without seconds and bytes, which differ from run to run."""
    total = Stats()
    for stats in all_stats:
        total.merge(stats)
    return {name: value for name, value in total.flatten().items() if not name.startswith(("time/", "memory/"))}


def save(trainer, url):
    trainer.save(str(url)).result()
    dist.barrier()


def load(trainer, url):
    """Starts the trainer again, from a checkpoint."""
    trainer.__init__(trainer.spec, trainer.dims.device, trainer.role, str(url))


def elements_read_in_resuming(trainer, url):
    """Of the models' own files."""
    with mock.patch.object(WeightFiles, "read_box", autospec=True, side_effect=WeightFiles.read_box) as read_box:
        load(trainer, url)
    return sum(math.prod(part.stop - part.start for part in call.args[2]) for call in read_box.call_args_list)


def export(trainer, url):
    trainer.export(str(url))


def own_shards(trainer):
    return [shard._replace(values=shard.values.to("cpu", shard.dtype, copy=True)) for shard in trainer.weights()]


def weights(trainer):
    """On the first rank, the tensors that all ranks' published shards make up. Each element must be in just one."""
    shards = [shard for part in trainer.dims.all_gather(own_shards(trainer)) for shard in part]
    tensors = {shard.name: torch.empty(shard.shape, dtype=shard.dtype) for shard in shards}
    covered = {name: torch.zeros(tensor.shape) for name, tensor in tensors.items()}
    for shard in shards:
        box = box_at(shard.offset, shard.values.shape)
        tensors[shard.name][box] = shard.values
        covered[shard.name][box] += 1
    assert all((each == 1).all() for each in covered.values())
    return tensors if trainer.dims.rank == 0 else {}


def publish(trainer, version):
    """This rank's shard of a version, with chunks for handles, and the number of collectives that it took."""
    if version == 0:
        trainer.sender = WeightSender(put_copy)
    with CommDebugMode() as collectives:
        sending = trainer.sender.capture(version, trainer.weights())
    return sending.result(), collectives.get_total_counts()


def publish_interleaved(trainer):
    """The notices and the first version of a trainer that takes its checkpoint's `up_proj` to have interleaved rows."""
    rule = WeightConverter("up_proj.weight", "up_proj.weight", [Interleave(dim=0)])
    with mock.patch("rljob.models.conversion.get_model_conversion_mapping", return_value=[rule]):
        trainer = Trainer(trainer.spec, trainer.dims.device)
    return trainer.notices, publish(trainer, 0)


def notices(trainer):
    return trainer.notices


def use_plain_rows(trainer):
    trainer.packed = False


def park(trainer, parts=tuple(TrainerState)):
    """Offloads these parts of the state. Returns the bytes that the tensors' storages hold before and after."""
    modules = [*trainer.models.values(), *([trainer._encoder.lm] if trainer._encoder else [])]
    tensors = [parameter for module in modules for parameter in module.parameters()]
    tensors += [moment for each in trainer.optimizers.values() for pair in each.moments.values() for moment in pair]
    storages = [local_shard(tensor).untyped_storage() for tensor in tensors]
    before = sum(storage.nbytes() for storage in storages)
    trainer.offload(parts)
    return before, sum(storage.nbytes() for storage in storages)


def lend_gpu(trainer):
    """The bytes that torch holds on the GPU before and after offloading."""
    before = torch.cuda.memory_allocated()
    trainer.offload(set(TrainerState))
    return before, torch.cuda.memory_allocated()


def keep_gpu(trainer):
    """Lends the GPU with all the state left on it. Returns the bytes of tensors before and after, and of the cache."""
    before = torch.cuda.memory_allocated()
    trainer.offload([])
    return before, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def publish_offloaded(trainer, groups, parts):
    """Publishes two versions, with these parts offloaded in between. Returns the second one's chunks, pickled."""
    sender = WeightSender(pickle.dumps)
    sender.capture(0, trainer.weights()).result()
    trainer.offload(parts, sender.published)
    assert all(bool(bits.untyped_storage().nbytes()) != (TrainerState.PUBLISHED in parts) for bits in sender.published)
    train(trainer, groups)
    version = sender.capture(1, trainer.weights()).result()
    return version.is_snapshot, version.handles


def failure(trainer, action, *arguments):
    """The error that an action raises."""
    try:
        action(trainer, *arguments)
    except Exception as error:
        return error
    return None


def saved_tensors(url, role="policy", suffix=""):
    """A checkpoint's whole tensors. With the suffix `/exp_avg`, after one update, a tenth of the gradient."""
    saved, tensors = SavedShards(str(url)), {}
    for name, (entry, *_) in saved._entries.items():
        if name.startswith(f"{role}/") and name.endswith(suffix) and name.count("/") == 1 + bool(suffix):
            tensors[name.split("/")[1].removeprefix("lm.")] = saved.whole(name, torch.empty(entry["wholeShape"]))
    return tensors


def assert_close(found, expected, tolerance=1e-4):
    """Each tensor is within the tolerance, relative to its own length."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values())  # some gradients are zero but for rounding
    assert floor > 0
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), floor), name


def fill_disk(trainer, url):
    """Saves and exports while no file of rank 0 may grow past a kilobyte. Returns the errors."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    errors = trainer.save(f"{url}/shards").exception(), failure(trainer, export, f"{url}/model")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return errors


def save_and_go_on(trainer, url, groups):
    """Takes the second step before the first one's checkpoint is written."""
    gate = threading.Event()
    trainer._writer.thread.submit(gate.wait)
    future = trainer.save(str(url))
    with mock.patch("rljob.consumer.optimizer.LENDING_SECONDS", 0):
        stats = train(trainer, groups, 2)
    assert not future.done()
    gate.set()
    future.result()
    dist.barrier()
    return stats


def export_in_small_files(trainer, url):
    with mock.patch("rljob.consumer.export.FILE_BYTES", 20_000):
        export(trainer, url)


def bypass_an_mlp(trainer, ranks, scale=None):
    """On these ranks the first MLP adds nothing: it is not called, or with a scale of 0 it is."""
    if dist.get_rank() in ranks:
        mlp = trainer.policy.lm.model.layers[0].mlp
        forward = mlp.forward
        mlp.forward = torch.zeros_like if scale is None else lambda hidden: forward(hidden) * scale


def start_with_a_wrong_backward(trainer):
    """Starts another trainer, whose packed attention gives the right outputs but no gradient to the keys."""
    attend = attention._looped_attention
    with (
        mock.patch.object(attention, "_looped_attention", lambda q, k, *rest: attend(q, k.detach(), *rest)),
        mock.patch("rljob.consumer.trainer.check_layout"),  # as with a kernel that the float32 miniature does not use
    ):
        other = Trainer(trainer.spec, trainer.dims.device)
    return other.packed, other.notices


def check_again(trainer):
    """Runs the start-up check on each model. Returns its reasons, and whatever it left changed."""

    def state():
        tensors = {(name, key): each for name, model in trainer.models.items() for key, each in model.tensors().items()}
        return {key: local_shard(each).clone() for key, each in tensors.items()} | {"random": torch.get_rng_state()}

    before = state()
    reasons = [packing_unsupported_reason(model) for model in trainer.models.values()]
    changed = [key for key, values in state().items() if not torch.equal(values, before[key])]
    for model in trainer.models.values():
        changed += [name for name, each in model.named_parameters() if each.grad is not None] + model.passes
    return reasons, changed


def leftovers(trainer):
    """How many process groups there have been, and how many of the reference's passes FSDP still lists."""
    passes = trainer.models["reference"]._get_fsdp_state()._comm_ctx.post_forward_order
    return dist.get_pg_count(), len(passes)


def with_model(spec, **fields):
    return spec.model_copy(update={"model": spec.model.model_validate(spec.model.model_dump() | fields)})


def together(parts):
    """All ranks' tensors, each of which must come from exactly one."""
    assert sum(map(len, parts)) == len(set().union(*parts))
    return {name: tensor for part in parts for name, tensor in part.items()}


def stored(folder):
    return together([safetensors.torch.load_file(file) for file in Path(folder).glob("*.safetensors")])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def layout(data=1, **split):
    ranks = data * split.get("tensor", 1) * split.get("pipeline", 1) * split.get("sequence", 1)
    return {"replicas": ranks, "parallelism": split}


def install_code(trainer):
    usercode.install(trainer.spec.code, None)
