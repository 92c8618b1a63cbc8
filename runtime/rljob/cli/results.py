"""`rljob export` and `rljob report`, which read what a run has left."""

import logging
import sys
from pathlib import Path

from rljob.driver.checkpoints import latest_checkpoint, read_checkpoint, whole_steps
from rljob.driver.run_folder import RunFolder
from rljob.errors import DamagedCheckpoint, UserError
from rljob.report.page import page_of
from rljob.storage import Folder
from rljob_api.job import Spec

log = logging.getLogger(__name__)


def export_step(folder: str, step: int | None, output: str) -> None:
    exported = write_checkpoint(folder, step, output)
    print(f"Step {exported} is in {Folder(output)}", file=sys.stderr)


def write_checkpoint(folder: str, step: int | None, output: str) -> int:
    """Writes a run's checkpoint, by default its latest, as a model folder. Returns its step."""
    run = RunFolder(folder)
    if run.record is None:
        raise UserError(f"{run.root} has no run.json. Name the folder that `rljob run` wrote.")
    root = run.root
    checkpoint = latest_checkpoint(root, run.damaged) if step is None else read_checkpoint(root, step, run.damaged)
    if checkpoint is None:
        wanted = "" if step is None else f" of step {step}"
        raise UserError(f"{root} has no checkpoint{wanted}. Its saved steps: {_listed_steps(run)}.")
    target = Folder(output)
    if target.names():
        raise UserError(f"--output {target} is not empty. Name a new folder.")
    spec = Spec.model_validate(run.record["spec"])
    _check_base(root, spec, run.record.get("fingerprints", {}).get("model"))
    from rljob.consumer.export import export_checkpoint

    try:
        export_checkpoint(spec, checkpoint.shards, target.url)
    except (DamagedCheckpoint, OSError) as error:
        for name in target.names():
            target.remove(name)
        if isinstance(error, OSError):
            raise OSError(f"Cannot export step {checkpoint.step} to {target}: {error}") from error
        run.damaged[checkpoint.home.url] = str(error)
        others = f"The run's other saved steps, for --step: {_listed_steps(run)}."
        raise UserError(" ".join(filter(None, [str(error), run.other_libraries(), others]))) from error
    return checkpoint.step


def _listed_steps(run: RunFolder) -> str:
    return ", ".join(map(str, whole_steps(run.root, run.damaged))) or "none"


def _check_base(root: Folder, spec: Spec, then: dict[str, str] | None) -> None:
    """Compares the model with its fingerprint `then`. An export takes its config, tokenizer and untrained weights."""
    from rljob.models.fingerprint import model_fingerprint

    name = spec.model.name
    now = model_fingerprint(spec.model)
    if then and (not now or now["weights"] != then["weights"]):
        fate = "now holds other weights or another config" if now else "is gone"
        raise UserError(f"{root} was trained from the model in {name}, which {fate}. Put that model back there.")
    if then and now and now["tokenizer"] != then["tokenizer"]:
        log.warning(
            "The tokenizer or chat template in %s has changed since the run. The export gets the new one.", name
        )
    if now and not then:
        log.warning("%s has no fingerprint of %s, so rljob cannot tell whether that is the same model.", root, name)


def write_report(folders: list[str], output: Path) -> None:
    if output.is_dir() or output.parts[0].endswith(":"):  # what is left of a URL
        raise UserError(f"--output {output} is not a local file. Name one, such as report.html.")
    try:
        page = page_of(folders)
    except PermissionError as error:
        raise UserError(f"A folder cannot be read: {error}. Check your access to it.") from error
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise UserError(f"--output {output} cannot be written ({error.strerror}). Choose another file.") from error
    print(f"The report is in {output}", file=sys.stderr)
