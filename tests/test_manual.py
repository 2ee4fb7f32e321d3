"""The manual's snippets run as they stand, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import fastdp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TREES = ("fastdp", "tests", "benchmarks", "csrc")


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


# Those of distributed.md need several processes: tests/distributed runs them.
@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.stem != "distributed"], ids=lambda p: p.stem
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)
    assert any("fastdp" in snippet for snippet in snippets(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/design.md"])
def test_the_files_that_a_map_of_the_code_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / page).read_text())
    known = [f"{path}{'/' * path.is_dir()}" for top in TREES for path in (ROOT / top).rglob("*")]
    known += [f"{ROOT / top}/" for top in TREES]
    assert paths and [p for p in paths if not any(one.endswith(f"/{p}") for one in known)] == []


def test_every_public_name_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    assert set(fastdp.__all__) <= listed
