"""Reads folders of runs and sweeps, and puts them on one page. All text passes through the template's escaping."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files

import jinja2

from rljob.driver.run_folder import RunFolder
from rljob.errors import UserError
from rljob.report.curves import MAX_POINTS, charts_for
from rljob.report.run import RunView, duration
from rljob.report.series import Series, series_of
from rljob.report.sweep import SWEEP, SweepView
from rljob.stats.catalogue import look_up
from rljob.storage import Folder

RUN = "run.json"
MAX_RUNS = 100
MAX_DETAILED = 10  # runs that the page shows in full, with their timelines and episodes


def page_of(locations: Sequence[str]) -> bytes:
    # A model can write half of a surrogate pair, which UTF-8 cannot hold.
    return render(*read_folders(locations)).encode(errors="backslashreplace")


def read_folders(locations: Sequence[str]) -> tuple[list[RunView], list[SweepView]]:
    folders = list({folder.url: folder for folder in map(Folder, locations)}.values())
    records = [_record_of(folder) for folder in folders]
    if (count := records.count(RUN)) > MAX_RUNS:
        raise UserError(f"A report compares up to {MAX_RUNS} runs, and these are {count}. Name fewer.")
    found = list(zip(names_of([folder.url for folder in folders]), folders, records, strict=True))
    runs = [RunView(name, RunFolder(folder.url)) for name, folder, record in found if record == RUN]
    return runs, [_sweep(name, folder) for name, folder, record in found if record == SWEEP]


def names_of(urls: Sequence[str]) -> list[str]:
    """The shortest endings that tell the folders apart."""
    paths = [url.split("/") for url in urls]

    def name(path: list[str]) -> str:
        others = [other for other in paths if other != path]
        length = next(size for size in range(1, len(path) + 2) if all(o[-size:] != path[-size:] for o in others))
        return "/".join(path[-length:])

    return [name(path) for path in paths]


def _record_of(folder: Folder) -> str:
    for record in (RUN, SWEEP):
        if folder.has(record):
            return record
    if not (names := folder.names()):
        raise UserError(f"{folder} is no folder, or is empty. Name a folder that `rljob run` or `rljob profile` wrote.")
    inner = next((name for name in names[:20] if (folder / name).has(RUN) or (folder / name).has(SWEEP)), None)
    remedy = f"Did you mean {folder / inner}?" if inner else "Name a folder that `rljob run` or `rljob profile` wrote."
    raise UserError(f"{folder} has no {RUN} or {SWEEP}. {remedy}")


def _sweep(name: str, folder: Folder) -> SweepView:
    try:
        return SweepView(name, folder)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is no sweep that this rljob can read ({error!r}). Run the sweep again.") from error


def render(runs: Sequence[RunView], sweeps: Sequence[SweepView]) -> str:
    own = files("rljob.report")
    library = files("plotly").joinpath("package_data/plotly.min.js")
    scripts = [script.read_text("utf-8") for script in (library, own / "page.js")] if runs else []
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rljob.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    series = series_of(runs)
    points = MAX_POINTS * MAX_DETAILED // max(MAX_DETAILED, len(series))  # which bounds the page's size
    return environment.get_template("page.html").render(
        runs=runs,
        series=series,
        has_overview=len(runs) > min(len(series), MAX_DETAILED),
        detailed=[each.runs[0] for each in series[:MAX_DETAILED]],
        sets=sorted({name for each in series for name in each.sets}),
        sweeps=sweeps,
        written=datetime.now(UTC),
        charts=charts_for([each.curves for each in series]),
        meanings={key: _meaning(key) for key in sorted({key for each in series for key in each.curves})},
        settings=_settings(series),
        data=[each.for_script(points, index < MAX_DETAILED) for index, each in enumerate(series)],
        scripts=scripts,
        # The browser runs these scripts and no others, and fetches nothing, even if some text were to escape.
        allowed=" ".join(map(_source_hash, scripts)) or "'none'",
    )


def _meaning(key: str) -> str:
    found = look_up(key)
    return found[0].meaning if found else ""


def _settings(runs: Sequence[Series]) -> dict[str, list[str]]:
    """All of one run's, or those in which several differ."""
    paths = sorted({path for run in runs for path in run.settings})
    rows = {path: [json.dumps(run.settings.get(path), ensure_ascii=False) for run in runs] for path in paths}
    return {path: values for path, values in rows.items() if len(runs) == 1 or len(set(values)) > 1}


def _source_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
