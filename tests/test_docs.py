"""Every link, anchor, repository path and module that the docs, the chart or the workflows name exists."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
OTHER_FILES = ("charts/**/*.yaml", "charts/**/*.txt", ".github/**/*.yaml", ".ci/*", "examples/**/*.yaml", "Makefile")
TEXTS = PAGES + sorted(path for pattern in OTHER_FILES for path in ROOT.glob(pattern))
FOLDERS = ("benchmarks", "charts", "crds", "docs", "examples", "hack", "operator", "runtime", "tests", ".ci", ".github")
REPOSITORY_PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*[\w*]")


def relative(path):
    return str(path.relative_to(ROOT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_repository_paths_exist():
    named = {(relative(text), path) for text in TEXTS for path in REPOSITORY_PATH.findall(text.read_text())}
    assert ("CONTRIBUTING.md", "tests/support/tiny.py") in named
    in_the_chart = ROOT / "charts/rljob/files"
    assert not [(text, path) for text, path in sorted(named) if not [*ROOT.glob(path), *in_the_chart.glob(path)]]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_source_files_exist(page):
    """These pages name a file by the end of its path, as in `driver/loop.py`."""
    sources = [f"/{relative(path)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"([\w/]+\.py)\b", (ROOT / page).read_text())
    assert named
    assert not [name for name in named if not any(source.endswith(f"/{name.lstrip('/')}") for source in sources)]


def test_modules_exist():
    named = {module for text in TEXTS for module in re.findall(r"python -m ([\w.]*\w)", text.read_text())}
    assert named
    assert not [module for module in named if not find_spec(module)]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
