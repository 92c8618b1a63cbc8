"""Runs model-written Python away from the job's secrets, files and network."""

from rljob.sandbox.run import Program, Result, Sandbox, SandboxFailed, arguments_text

__all__ = ["Program", "Result", "Sandbox", "SandboxFailed", "arguments_text"]
