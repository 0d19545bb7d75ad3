"""Read the project's Markdown pages."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def code_blocks(page):
    return [token for token in tokens(page) if token.type == "fence"]
