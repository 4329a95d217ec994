"""`undrift export`: write a run's model in a format that other programs read."""

from collections.abc import Callable
from pathlib import Path

from conf.errors import BadInputError
from task.export import Exported
from undrift.formats import onnx_file

WRITERS: dict[str, Callable[[Exported, Path], str]] = {"onnx": onnx_file.write}


def export(exported: Exported, out: Path, format_name: str) -> str:
    """Return what to tell the user."""
    try:
        if out.is_dir():
            out /= f"model.{format_name}"
        if out.exists():
            raise BadInputError(f"{out} already exists; choose another name, or remove it")
        return f"Wrote {out}. {WRITERS[format_name](exported, out)}"
    except OSError as error:
        raise BadInputError(f"cannot write to {out}: {error.strerror}") from None
