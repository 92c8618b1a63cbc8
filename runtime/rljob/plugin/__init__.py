"""`kubectl rljob`: sends a job with its local files, follows its log, and copies out its results. It needs no torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rljob.cli import Manifest, Overrides, Sweeps
from rljob.cli.errors import handling_errors
from rljob.plugin.kubectl import split_flags

app = typer.Typer(
    help="Sends RLJobs with their local files, follows their logs, and copies out their results.",
    epilog="kubectl's own options, such as --namespace, --context and --kubeconfig, go anywhere after `rljob`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="An RLJob, or NAME.profile for an RLProfile.")]
Place = Annotated[
    str | None, typer.Option("--storage", metavar="CLAIM|URL", help="For a deleted job: its claim or its storage.uri.")
]
OldManifest = Annotated[
    Path | None,
    typer.Option("--manifest", metavar="JOB.yaml", help="For a deleted job: where to read its storage and Secrets."),
]


@app.command("submit")
def submit_job(
    context: typer.Context,
    manifest: Manifest,
    name: Annotated[str | None, typer.Option(help="The job's name, in place of the manifest's.")] = None,
    overrides: Overrides = None,
    sweeps: Sweeps = None,
) -> None:
    """Applies a job. Its local code goes inside it, and its local data and models to its storage."""
    with handling_errors():
        from rljob.plugin.submit import submit_jobs

        submit_jobs(context.obj, manifest, name, overrides or [], sweeps or [])


@app.command("logs")
def print_logs(
    context: typer.Context,
    name: Name,
    follow: Annotated[
        bool, typer.Option("--follow/--no-follow", "-f", help="Goes on until the job ends or is suspended.")
    ] = True,
    stored: Annotated[bool, typer.Option("--stored", help="Prints only the run folder's logs, and ends.")] = False,
    storage: Place = None,
    manifest: OldManifest = None,
) -> None:
    """Prints the log of every attempt. Those whose pods are gone come from the run folder."""
    with handling_errors(streams=True):
        from rljob.plugin.logs import JobLog

        log = JobLog(context.obj, name, storage, manifest)
        if stored:
            log.print_stored()
        else:
            log.print_all(follow)


@app.command("fetch")
def fetch_files(
    context: typer.Context,
    name: Name,
    items: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ITEM]...",
            help="model, report, episodes, checkpoints, or any other path in the run folder. "
            "[default: all but checkpoints, exports and replaced]",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The folder to copy into. [default: NAME]")
    ] = None,
    storage: Place = None,
    manifest: OldManifest = None,
) -> None:
    """Copies from a job's run folder, while it runs or afterwards."""
    with handling_errors():
        from rljob.plugin.fetch import fetch_items
        from rljob.plugin.jobs import find_job, job_to_copy_for

        job = job_to_copy_for(context.obj, name, find_job(context.obj, name), storage, manifest)
        fetch_items(context.obj, job, items or [], output or Path(name))


def main() -> None:
    kubectl, arguments = split_flags(sys.argv[1:])
    app(arguments, prog_name="kubectl rljob", obj=kubectl)
