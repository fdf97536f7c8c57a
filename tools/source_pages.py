"""MkDocs hooks that give the site a page for each file outside docs/ that the manual links to.

The Markdown keeps its plain relative links, which work for readers of the repository.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"(?<=\]\()\.\./[^)#\s]*(?:#[^)\s]*)?(?=\))")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".cff": "yaml", ".sbatch": "bash", ".sh": "bash"}


def _outside(link: str, page: str) -> str | None:
    """The link's path from the repository's root. MkDocs itself reports one that leads nowhere."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page), link.split("#")[0]))
    return path if not path.startswith(("docs/", "..")) and (ROOT / path).exists() else None


def _page(path: str) -> str:
    return f"source/{path.replace('/', '-').lstrip('.')}.md"


def _block(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _shown(file: Path) -> str:
    if file.is_dir():
        inside = sorted(each for each in file.glob("[!._]*") if each.is_file())
        return "\n\n".join(f"## `{each.name}`\n\n{_shown(each)}" for each in inside)
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return text
    if file.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        kinds = {"code": "python"}
        blocks = (_block("".join(c["source"]), kinds.get(c["cell_type"], "text")) for c in cells)
        return "\n\n".join(blocks)
    return _block(text, _LANGUAGES.get(file.suffix, "text"))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = {
        _outside(link, page.src_uri)
        for page in files.documentation_pages()
        for link in _LINK.findall(page.content_string)
    }
    for path in sorted(filter(None, linked)):
        content = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n{_shown(ROOT / path)}\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _page(path), content=content, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri

    def moved(link: re.Match[str]) -> str:
        path = _outside(link[0], here)
        return posixpath.relpath(_page(path), posixpath.dirname(here) or ".") if path else link[0]

    return markdown if here.startswith("source/") else _LINK.sub(moved, markdown)
