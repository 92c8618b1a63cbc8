"""`rljob-operator`."""

import asyncio
import gc
import json
import logging
import re
import resource
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from rljob_api.errors import ExitCode, UserError
from rljob_api.manifest import load_document, validate
from rljob_api.schema import DEFINITIONS, NAME_PATTERN
from rljob_operator.settings import load_settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

Values = Annotated[Path | None, typer.Option(help="A file of the chart's values: node pools, defaults and the rest.")]


@app.command()
def run(
    values: Values = None,
    port: Annotated[int, typer.Option(help="Serves /healthz, /readyz and /metrics.")] = 8080,
    host: Annotated[str | None, typer.Option(help="The address to serve them on. All if left out.")] = None,
    lease: Annotated[
        str | None, typer.Option(help="NAMESPACE/NAME of a Lease. Of the operators that name it, one acts at a time.")
    ] = None,
) -> None:
    """Runs the operator, in a pod or on the cluster of the current kubeconfig."""
    import uvloop

    from rljob_operator.serve import serve

    logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
    logging.getLogger("kopf").setLevel(logging.WARNING)
    settings = load_settings(values)
    # A full collection stops every pass, and would mostly walk the libraries' objects.
    gc.freeze()
    gc.set_threshold(20_000)
    while uvloop.run(serve(settings, host, port, lease)):
        pass


@app.command()
def containers(
    image: Annotated[str, typer.Option(help="The operator's image, with which a new pod checks its isolation.")],
    values: Values = None,
    port: int = 8080,
    host: Annotated[str | None, typer.Option(help="The address to serve on. All if left out.")] = None,
) -> None:
    """Runs the container service, which makes a pod for each episode of the jobs that ask."""
    from rljob_operator.containers.service import serve_containers

    logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each lease and each shell holds sockets
    # Not uvloop, whose TLS drops what a slow reader has yet to read when the peer closes: a command's last output.
    asyncio.run(serve_containers(load_settings(values), image, host, port))


@app.command()
def render(
    manifest: Path,
    values: Values = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="Such as training.steps=5.")] = None,
) -> None:
    """Prints the objects that the operator would create for a job or a profile."""
    from rljob_operator.children import all_children
    from rljob_operator.children.blueprint import Blueprint, Fault

    # Paths stay as they were written, as they would under `kubectl apply`.
    job = validate(load_document(manifest, overrides or ()), str(manifest))
    definition = DEFINITIONS[job.kind]
    if len(job.name) > definition.max_name_length or not re.fullmatch(NAME_PATTERN, job.name):
        raise UserError(f"{manifest}: metadata.name is '{job.name}', but {definition.name_rule}.")
    try:
        children = all_children(Blueprint(job.metadata | {"name": job.name}, job.spec, load_settings(values)))
    except Fault as fault:
        raise UserError(f"{manifest}: {fault}") from None
    # By way of JSON, since YAML would write an object that is used twice as an alias.
    yaml.safe_dump_all(json.loads(json.dumps(children)), sys.stdout, sort_keys=False, allow_unicode=True)


def main() -> None:
    try:
        app()
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(ExitCode.USER_ERROR)
