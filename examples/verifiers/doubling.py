"""A small taskset. A published one is installed in the virtual environment instead, and named in env.toml."""

import verifiers.v1 as vf

__all__ = ["DoublingTaskset"]


class DoublingData(vf.TaskData):
    answer: int


class DoublingTask(vf.Task[DoublingData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.strip(" .\n").rpartition(" ")[2] == str(self.data.answer))


class DoublingTaskset(vf.Taskset[DoublingTask, vf.TasksetConfig]):
    def load(self):
        for number in range(1, 100):
            data = DoublingData(prompt=f"What is {number} + {number}?", answer=2 * number)
            yield DoublingTask(data, self.config.task)
