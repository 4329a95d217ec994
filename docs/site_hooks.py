"""MkDocs' hooks: lay the site out like the repository, and fill in the generated references."""

import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from undrift.cli import app

DOCS = Path(__file__).parent
PUBLISHED = (
    "*.md",
    "LICENSE",
    "benchmarks/*.md",
    "benchmarks/*.png",
    "benchmarks/*.yaml",
    "conf/**/*.yaml",
    "containers/Dockerfile",
    "docs/*.css",
    "docs/**/*.md",
    "docs/**/*.png",
    "examples/*.*",
    "strategies/**/*.py",
    "task/objectives/*.py",
    "undrift/api.py",
)
"""The pages, and the files that they may link to."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give each file its path in the repository, so that one link works there and on the site."""
    root = DOCS.parent
    theme = [file for file in files if file.src_dir != config.docs_dir]
    ours = [
        File(str(path.relative_to(root)), str(root), config.site_dir, config.use_directory_urls)
        for pattern in PUBLISHED
        for path in sorted(root.glob(pattern))
    ]
    return Files([*theme, *ours])


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda found: _GENERATED[found[1]](), markdown)


def settings() -> str:
    return runpy.run_path(str(DOCS / "settings_page.py"))["tables"]()


def commands() -> str:
    return "\n\n".join(_helps("undrift", typer.main.get_command(app)))


def _helps(name: str, command: Any) -> Iterator[str]:
    if not hasattr(command, "commands"):
        context = command.context_class(command, info_name=name, terminal_width=100)
        yield f"## `{name}`\n\n```text\n{command.get_help(context)}\n```"
        return
    for word, subcommand in command.commands.items():
        yield from _helps(f"{name} {word}", subcommand)


_GENERATED = {"settings": settings, "commands": commands}
