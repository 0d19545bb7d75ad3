"""The manual is complete, and what it points to exists."""

import re
import runpy

import pytest

from support.markdown import ROOT, code_blocks, tokens

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples/README.md", *MANUAL]
SOURCE = ROOT / "src/moorage"
# A page names a source file from the top of the repository, or from the top of the package.
TOP_FOLDERS = {"src", "tests", "scripts", "benchmarks", "examples", "docs", ".ci", ".github"}
PATH = re.compile(r"(?<![\w./-])(?:[\w.-]+/)+[\w.-]*")
NAME = re.compile(r"\w+(\.(?!py$|toml$)\w+)*")
# These folders belong to a user's model or to a tutorial.
NOT_SOURCE = ("code/", "model/")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or ()]


def links(page):
    """Each link within the project, as a path and the anchor in it."""
    for token in inline_tokens(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives to the headings."""
    parsed = tokens(page)
    headings = [parsed[n + 1].content for n, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_sources(page):
    texts = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    texts += [block.content for block in code_blocks(page) if block.info in ("mermaid", "sh")]
    # A guide may tell the reader to create a file.
    created = re.findall(r'title="(.+)"', "\n".join(block.info for block in code_blocks(page)))
    for path in PATH.findall("\n".join(texts)):
        if path in created or path.startswith(NOT_SOURCE):
            continue
        in_repository = path.partition("/")[0] in TOP_FOLDERS
        in_package = path.endswith(".py") or (page.parent.name == "development" and path[-1] == "/")
        if (in_repository or in_package) and not (
            (ROOT / path).exists() or (SOURCE / path).exists()
        ):
            yield path


@each_page
def test_every_link_leads_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@each_page
def test_every_source_file_that_is_named_exists(page):
    assert list(missing_sources(page)) == []


def test_every_name_on_a_development_page_is_in_the_code():
    files = [*SOURCE.rglob("*.py"), *ROOT.glob("tests/support/*.py")]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}
    unknown = [
        f"{page.name}: {token.content}"
        for page in ROOT.glob("docs/development/*.md")
        for token in inline_tokens(page)
        if token.type == "code_inline" and NAME.fullmatch(token.content)
        if not words.issuperset(token.content.split("."))
    ]
    assert unknown == []


@each_page
def test_every_page_has_an_example(page):
    assert any(block.info.startswith(("sh", "python")) for block in code_blocks(page))


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    assert set(MANUAL) - {path for path, _ in links(index)} == {index}


def test_every_example_has_a_tutorial_that_runs_it():
    examples = {script.parent.name for script in ROOT.glob("examples/*/main.py")}
    tutorials = {page.stem for page in ROOT.glob("docs/tutorials/*.md")}
    # The README runs this one, through `make demo`.
    assert examples - tutorials == {"first-endpoint"}


def test_the_generated_pages_are_up_to_date():
    generated = runpy.run_path(str(ROOT / "scripts/docs.py"))["generated_pages"]()
    stale = [path.name for path, text in generated.items() if path.read_text("utf-8") != text]
    assert stale == [], "run `make docs`"
