"""A worker extension that lets tests see and spoil vLLM's weights, and makes its CPU worker more like a GPU's.

Its sleep at level 2 really loses the parameters. With `UNPACKED` set, linear layers compute with their parameters, as
on a GPU, and not with copies in oneDNN's layout. vLLM imports this before it loads the model.
"""

import os
from contextlib import nullcontext

import torch
from vllm import _custom_ops
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform

from rljob.producer.engines.vllm import worker as worker_module


def _sleep(worker, level=1):
    if level == 2:
        for parameter in worker.get_model().parameters():
            parameter.data.fill_(torch.nan)


if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker  # whose import replaces parts of torch.accelerator

    CPUWorker.sleep = _sleep
if os.environ.get("UNPACKED"):
    _custom_ops._supports_onednn = False
    utils.check_cpu_sgl_kernel = lambda *_: False


class OpenWorker(worker_module.WorkerExtension):
    def save_weights(self, folder):
        """A matrix is read by multiplying the identity with it, so it is what the layer computes with."""
        model = self.get_model()
        weights = {name: parameter.data for name, parameter in model.named_parameters(remove_duplicate=False)}
        for name, layer in model.named_modules():
            if hasattr(layer, "cpu_linear") and name != "model.embed_tokens":
                width = layer.embedding_dim if name == "lm_head" else layer.input_size_per_partition
                identity = torch.eye(width, dtype=layer.weight.dtype)
                weights[f"{name}.weight"] = layer.cpu_linear(identity, layer.weight, None).T
        torch.save(weights, f"{folder}/{self.rank}.pt")

    def spoil(self, name, rank):
        if rank == self.rank:
            self.get_model().get_parameter(name).data.view(-1)[-1] += 1

    def overlook_kernels(self):
        """Makes the tracer miss that oneDNN packs a copy of the tied head."""
        worker_module.KernelWatcher = nullcontext

    def lose_rotations_in_sleep(self):
        """Which no reload brings back."""
        self.sleep = lambda level: self.get_model().model.layers[0].self_attn.rotary_emb.cos_sin_cache.mul_(8).numel()
