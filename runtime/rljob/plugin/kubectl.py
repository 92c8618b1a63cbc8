"""kubectl itself, through which every request goes, so that its context, its flags and its logins all apply."""

import argparse
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rljob.errors import UserError

Body = dict[str, Any]

# As `kubectl options` lists them.
_WITH_VALUE = (
    "--as",
    "--as-group",
    "--as-uid",
    "--as-user-extra",
    "--cache-dir",
    "--certificate-authority",
    "--client-certificate",
    "--client-key",
    "--cluster",
    "--context",
    "--kubeconfig",
    "--kuberc",
    "--namespace -n",
    "--password",
    "--request-timeout",
    "--server -s",
    "--tls-server-name",
    "--token",
    "--user",
    "--username",
    "--v -v",
)
_SWITCHES = ("--disable-compression", "--insecure-skip-tls-verify", "--match-server-version", "--warnings-as-errors")


class KubectlError(UserError):
    """kubectl has failed, with this message."""


@dataclass(frozen=True)
class Kubectl:
    """kubectl, with the user's flags."""

    flags: tuple[str, ...] = ()

    def within(self, namespace: str) -> "Kubectl":
        return Kubectl((*self.flags, f"--namespace={namespace}"))

    def start(self, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(["kubectl", *self.flags, *arguments], stdout=subprocess.PIPE, **options)
        except FileNotFoundError:
            raise UserError("There is no kubectl on the PATH. Install it.") from None

    def run(self, *arguments: str, body: Body | None = None, **options: Any) -> str:
        """Its output. `body` is given as the file."""
        if body is not None:
            arguments += ("--filename=-",)
            options["stdin"] = subprocess.PIPE
        with self.start(*arguments, stderr=subprocess.PIPE, **options) as process:
            try:
                output, errors = process.communicate(None if body is None else json.dumps(body).encode())
            finally:
                process.kill()
        if process.returncode:
            raise failure(errors)
        return output.decode()

    def get(self, *arguments: str) -> Body | None:
        output = self.run("get", *arguments, "--ignore-not-found", "--output=json")
        return json.loads(output) if output else None

    def items(self, *arguments: str) -> list[Body]:
        return json.loads(self.run("get", *arguments, "--output=json"))["items"]


def failure(errors: bytes) -> KubectlError:
    message = errors.decode(errors="replace").strip().removeprefix("error: ")
    if " cannot " in message and "is forbidden: User" in message:
        message += "\nThe ClusterRole rljob-edit has all that `kubectl rljob` needs. Ask to be bound to it."
    if "doesn't have a resource type" in message or "no matches for kind" in message:
        message += "\nInstall rljob's chart on this cluster, or upgrade it."
    return KubectlError(message)


def split_flags(arguments: Sequence[str]) -> tuple[Kubectl, list[str]]:
    """kubectl with those arguments that are its own, and the rest."""
    parser = argparse.ArgumentParser("kubectl rljob", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    for names in map(str.split, _WITH_VALUE):
        parser.add_argument(*names, dest=names[0], action="append", default=[])
    switches = [argument for argument in arguments if argument.partition("=")[0] in _SWITCHES]
    values, rest = parser.parse_known_args([argument for argument in arguments if argument not in switches])
    flags = [f"{name}={value}" for name, given in vars(values).items() for value in given]
    return Kubectl((*flags, *switches)), rest
