"""Write a report.html that needs no other file, and the files that go beside it."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from conf.errors import BadInputError
from task.files import as_json, write_atomically, write_json

PAGE = "report.html"


def write_page(
    folder: Path,
    template: str,
    /,
    *,
    downloads: Mapping[str, str | bytes],
    files: Mapping[str, str | bytes] | None = None,
    documents: Mapping[str, Any] | None = None,
    **context: Any,
) -> Path:
    """`template` extends page.html, and `documents` are written as JSON.

    The `downloads` are within the page too, so that its links work wherever it is sent.
    """
    contents = {
        name: content.encode(errors="replace") if isinstance(content, str) else content
        for name, content in {**downloads, **(files or {})}.items()
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("undrift"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template(template).render(
        context,
        name=folder.resolve().name,
        downloads={name: base64.b64encode(contents[name]).decode() for name in downloads},
        plotly=get_plotlyjs(),
    )
    try:
        for name, document in (documents or {}).items():
            write_json(folder / name, as_json(document))
        for name, content in (contents | {PAGE: page.encode(errors="replace")}).items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / PAGE
