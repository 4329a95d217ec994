"""`undrift new`: a working strategy or aggregator in the user's folder, with its YAML and test."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from conf.errors import BadInputError
from conf.groups import is_reserved

TEMPLATES = Path(__file__).parents[1] / "templates"


def start(group: str, name: str) -> list[Path]:
    """Return the files written."""
    if (
        not re.fullmatch(r"[a-z][a-z0-9_]{0,49}", name)
        or any(map(keyword.iskeyword, (name, name.title())))
        or name.startswith("test_")
    ):
        raise BadInputError(f"'{name}' cannot name a module; use lower case, such as my_{group}")
    files = {Path(f"{name}.py"): f"{group}.py", Path(f"{name}.yaml"): f"{group}.yaml"}
    files[Path(f"test_{name}.py")] = f"test_{group}.py"
    for path in filter(Path.exists, files):
        raise BadInputError(f"{path} already exists")
    if is_reserved(group, name) or name == "null" or importlib.util.find_spec(name):
        raise BadInputError(f"'{name}' is taken, by a {group} or a Python module; choose another")
    if not Path("pyproject.toml").exists():
        files[Path("pyproject.toml")] = "pyproject.toml"
    words = {"name": name, "Name": name.title().replace("_", "")}
    try:
        for path, template in files.items():
            text = (TEMPLATES / f"{template}.txt").read_text("utf-8")
            path.write_text(Template(text).substitute(words), "utf-8")
    except OSError as error:
        raise BadInputError(f"cannot write {error.filename}: {error.strerror}") from None
    return list(files)
