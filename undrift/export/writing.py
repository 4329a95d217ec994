"""`undrift export`: write a run's model in a format that other programs read."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conf.errors import BadInputError
from conf.schema import rules_of
from task.export import Exported
from undrift.export import huggingface, onnx_file


def with_settings(exported: Exported, settings: Sequence[str]) -> Exported:
    from conf.compose import amend  # Hydra is slow to import
    from conf.overrides import parse

    [overrides] = parse(settings)
    for key in overrides.keys() - {"task.risk_by"}:
        raise BadInputError(f"{key} cannot change when exporting; only task.risk_by can")
    return replace(exported, config=amend(exported.config, overrides))


def export(exported: Exported, out: Path, format_name: str, as_adapter: bool = False) -> str:
    """Return what to tell the user."""
    if rules_of(exported.config.task).blocks:
        logging.getLogger("undrift").warning(
            "The exported model does not apply task.harmonize, so give it harmonised values"
        )
    is_folder = format_name == "huggingface"
    exported.refuse_if_incomplete()
    if as_adapter and not is_folder:
        raise BadInputError("--adapter needs --format huggingface")
    try:
        if out.is_dir() and not is_folder:
            out /= f"model.{format_name}"
        if out.exists() and not (is_folder and out.is_dir() and not any(out.iterdir())):
            raise BadInputError(f"{out} already exists; choose another name, or remove it")
        if is_folder:
            return f"Wrote {out}. {huggingface.write(exported, out.resolve(), as_adapter)}"
        return f"Wrote {out}. {onnx_file.write(exported, out)}"
    except OSError as error:
        raise BadInputError(f"cannot write to {out}: {error.strerror}") from None
