"""A worker extension that lets tests see and spoil vLLM's weights, and makes its CPU worker more like a GPU's.

Its sleep at level 2 really loses the parameters. With `UNPACKED` set, linear layers compute with their parameters, as
on a GPU, and not with copies in oneDNN's layout. vLLM imports this before it loads the model.
"""

import os

import torch
from vllm import _custom_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from rljob.producer.engines.vllm.worker import WorkerExtension


def _sleep(worker, level=1):
    if level == 2:
        for parameter in worker.get_model().parameters():
            parameter.data.fill_(torch.nan)


CPUWorker.sleep = _sleep
if os.environ.get("UNPACKED"):
    _custom_ops._supports_onednn = False
    utils.check_cpu_sgl_kernel = lambda *_: False


class OpenWorker(WorkerExtension):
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
