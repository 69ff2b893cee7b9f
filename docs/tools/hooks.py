"""MkDocs hooks: they add the repository's top-level pages, and the reference that reference.py renders."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from reference import RENDERERS

ROOT = Path(__file__).parents[2]
#: The path in the site of each file outside docs/ that a page links to.
TOP_LEVEL_FILES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "LICENSE": "license.txt",
    "CITATION.cff": "citation.txt",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, site_path in TOP_LEVEL_FILES.items():
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        text = re.sub(r"(?<=\]\()[\w.]+(?=\))", lambda link: TOP_LEVEL_FILES.get(link[0], link[0]), text)
        files.append(File.generated(config, site_path, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    render = RENDERERS.get(page.file.src_uri)
    return f"{markdown}\n\n{render()}" if render else markdown
