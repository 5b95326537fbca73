"""Sphinx's settings for `make site`. The pages are plain Markdown, and the README's index gives their order."""

import re
from pathlib import Path

project = "simmaster"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = "simmaster"
html_show_copyright = html_copy_source = False


def add_navigation(app, name, source):
    """Give the README a hidden table of contents for each heading of its index."""
    if name == root_doc:
        for part in source[0].partition("\n## Docs\n")[2].split("\n### ")[1:]:
            pages = "\n".join(re.findall(r"^\| \[.*?]\((.*?)\.md\)", part, re.MULTILINE))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part.splitlines()[0]}\n\n{pages}\n```\n"


def add_front_page(app, error):
    if error is None:
        Path(app.outdir, "index.html").write_bytes(Path(app.outdir, "README.html").read_bytes())


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_front_page)
