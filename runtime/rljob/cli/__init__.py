"""The `rljob` command. Each command imports what it needs when it is called, so that `--help` answers at once."""

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from rljob.cli.errors import handling_errors
from rljob.processes import GC_THRESHOLD
from rljob_api.driver import QUIET_ENV

app = typer.Typer(
    help="Reinforcement learning for language models: one manifest, on one machine or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Manifest = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="An RLJob manifest.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Overrides a field, as in training.steps=5. Repeatable."),
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option("--sweep", metavar="FIELD=A,B", help="One job for each value. Repeat it for each combination."),
]
OtherModel = Annotated[
    str | None,
    typer.Option("--model", metavar="PATH", help="A model, adapter, checkpoint or run folder, in place of the job's."),
]
Episodes = Annotated[Path | None, typer.Option("--output", metavar="FILE", help="Saves the episodes as JSON Lines.")]
Fit = Annotated[bool, typer.Option("--fit", help="Shrinks the roles to this machine.")]
MetricsPort = Annotated[int | None, typer.Option(min=0, max=65535, help="Serves /metrics and /status.")]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Joins this Ray cluster, in place of an embedded one.")
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"rljob {version('rljob')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Prints the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    manifest: Manifest,
    output: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The run folder or its URL; with --sweep, their parent. [default: runs/NAME]"),
    ] = None,
    overrides: Overrides = None,
    sweeps: Sweeps = None,
    fit: Fit = False,
    address: Address = None,
    metrics_port: MetricsPort = None,
) -> None:
    """Trains, or resumes the run in DIR."""
    from rljob.cli.records import transcribing

    with transcribing(), handling_errors() as ending:
        if sweeps:
            from rljob.cli.variants import run_variants, variants_of

            variants = variants_of(manifest, overrides or [], sweeps, None)
            run_variants(manifest, variants, output, fit, address, metrics_port)
            return
        from rljob.cli.launch import launched
        from rljob_api.manifest import load_job

        job = load_job(manifest, overrides or [])
        with launched(job, manifest, fit, address, metrics_port, ending) as launch:
            from rljob.cli.run import run_job

            run_job(job, output, launch)


@app.command()
def check(
    manifest: Manifest,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Prints the first N training rows as JSON.")] = 0,
    fit: Fit = False,
) -> None:
    """Checks the manifest, the model, the data and the rewards, with no weights loaded."""
    with handling_errors(streams=True):
        from rljob.cli.manifest import check_job

        check_job(manifest, overrides or [], show, fit)


@app.command()
def verify(
    manifest: Manifest,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N tasks of a source.")] = None,
) -> None:
    """Runs each Harbor task's tests after its reference solution and after none, and prints a JSON line for each."""
    with handling_errors(streams=True):
        from rljob.cli.verify import verify_tasks

        verify_tasks(manifest, overrides or [], limit)


@app.command()
def score(
    manifest: Manifest,
    rows: Annotated[Path, typer.Argument(metavar="ROWS.jsonl", help="Rows with a `completion`.")],
    overrides: Overrides = None,
) -> None:
    """Runs the job's rewards on completions, and prints a JSON line for each."""
    with handling_errors(streams=True):
        from rljob.cli.score import score_rows

        score_rows(manifest, rows, overrides or [])


@app.command("eval")
def evaluate(
    manifest: Manifest,
    model: OtherModel = None,
    output: Episodes = None,
    overrides: Overrides = None,
    fit: Fit = False,
    address: Address = None,
) -> None:
    """Evaluates a model on data.eval, and prints the stats as JSON."""
    with handling_errors() as ending:
        from rljob.cli.launch import launched
        from rljob_api.manifest import load_job

        job = load_job(manifest, overrides or [])
        with launched(job, manifest, fit, address, None, ending) as launch:
            from rljob.cli.evaluate import evaluate_job

            evaluate_job(job.spec, model, output, launch)


@app.command()
def sample(
    manifest: Manifest,
    prompts: Annotated[int, typer.Option(min=1, metavar="N", help="Prompts of each training source.")] = 3,
    samples: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="Episodes of each prompt. [default: up to 4]")
    ] = None,
    model: OtherModel = None,
    output: Episodes = None,
    overrides: Overrides = None,
    fit: Fit = False,
    address: Address = None,
) -> None:
    """Plays and scores a few training prompts, and shows what each reward read. Trains nothing."""
    with handling_errors(streams=True) as ending:
        from rljob.cli.launch import launched
        from rljob_api.manifest import load_job

        job = load_job(manifest, overrides or [])
        with launched(job, manifest, fit, address, None, ending) as launch:
            from rljob.cli.evaluate import sample_job

            sample_job(job.spec, model, output, prompts, samples, launch)


@app.command()
def export(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run folder, or its URL.")],
    output: Annotated[str, typer.Option(metavar="PATH", help="The model folder to write.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="The checkpoint. [default: the latest]")] = None,
) -> None:
    """Writes a checkpoint as a model folder."""
    with handling_errors():
        from rljob.cli.results import export_step

        export_step(folder, step, output)


@app.command()
def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Folders of runs or sweeps, or their URLs.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Writes one HTML page about the runs, which needs no network."""
    with handling_errors():
        from rljob.cli.results import write_report

        write_report(folders, output)


@app.command()
def profile(
    manifest: Annotated[Path, typer.Argument(metavar="PROFILE.yaml", help="An RLProfile manifest.")],
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="The sweep's folder, or its URL. [default: runs/NAME.profile]")
    ] = None,
    overrides: Overrides = None,
    fit: Fit = False,
    address: Address = None,
    metrics_port: MetricsPort = None,
) -> None:
    """Measures layouts and batch sizes, and recommends the fastest. Resumes the sweep in DIR."""
    with handling_errors() as ending:
        from rljob.cli.launch import launched, load_profile

        job = load_profile(manifest, overrides or [])
        with launched(job, manifest, fit, address, metrics_port, ending) as launch:
            from rljob.cli.profile import run_profile

            run_profile(job, output, launch)


@app.command("manifest")
def print_manifest(
    manifest: Manifest,
    name: Annotated[str | None, typer.Option(help="The job's name, in place of the manifest's.")] = None,
    overrides: Overrides = None,
    sweeps: Sweeps = None,
) -> None:
    """Prints the manifest with overrides applied and local modules inlined, for `kubectl apply -f -`."""
    with handling_errors(streams=True):
        from rljob.cli.manifest import portable_manifest
        from rljob.cli.variants import variants_of

        if sweeps:
            variants = variants_of(manifest, overrides or [], sweeps, name)
            documents = [portable_manifest(manifest, variant.overrides, None) for variant in variants]
        else:
            documents = [portable_manifest(manifest, overrides or [], name)]
        typer.echo("---\n".join(documents), nl=False)


importing = typer.Typer(help="Prints the RLJob for the settings of verl or TRL.", no_args_is_help=True)
app.add_typer(importing, name="import")
_PEERS_OPTIONS = {"ignore_unknown_options": True}


@importing.command("verl", context_settings=_PEERS_OPTIONS)
def import_from_verl(
    overrides: Annotated[list[str], typer.Argument(metavar="OVERRIDE...", help="What follows verl.trainer.main_ppo.")],
) -> None:
    """Prints the RLJob for a command line of verl's, and names on stderr what it could not carry over."""
    with handling_errors(streams=True):
        from rljob.cli.manifest import print_imported
        from rljob.peers.verl import import_verl

        print_imported(import_verl(overrides))


@importing.command("trl", context_settings=_PEERS_OPTIONS)
def import_from_trl(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.yaml", help="What `trl grpo --config` takes.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[--NAME VALUE]...", help="Settings, such as --num_processes 8.")
    ] = None,
) -> None:
    """Prints the RLJob for a GRPO config of TRL's, and names on stderr what it could not carry over."""
    with handling_errors(streams=True):
        from rljob.cli.manifest import print_imported
        from rljob.peers.trl import import_trl

        print_imported(import_trl(config, overrides or []))


def main() -> None:
    os.environ.update(QUIET_ENV)
    gc.set_threshold(GC_THRESHOLD)
    try:
        app(prog_name="rljob")
    finally:
        gc.freeze()  # spares the search on the way out too
