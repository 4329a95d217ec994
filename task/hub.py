"""Reach a pretrained model's files, on the Hugging Face hub or in a folder, or say why not."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conf.errors import BadInputError


def library() -> Any:
    import transformers  # slow to import

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def find_commit(name: str, revision: str | None) -> str | None:
    """Return None for a folder.

    Given a branch with no safetensors, `transformers` would load those of anyone's pull request.
    Given a commit, it does not.
    """
    if Path(name).is_dir():
        return None
    return Path(library().utils.cached_file(name, "config.json", revision=revision)).parent.name


def read_json(name: str, commit: str | None, file: str) -> dict[str, Any]:
    """Return nothing for a file that the model lacks, and raise if that cannot be known."""
    try:
        path = library().utils.cached_file(name, file, revision=commit)
    except OSError as error:
        # An absent file has no cause, or a plain 404 from a mirror of the hub.
        answers = [getattr(link, "response", None) for link in _chain(error)[1:]]
        is_missed = any(getattr(answer, "status_code", None) == 404 for answer in answers)
        if error.errno or (answers and not is_missed):
            raise
        return {}
    return json.loads(Path(path).read_bytes()) if path else {}


@contextlib.contextmanager
def explained(what: str, name: str, offline: str) -> Iterator[None]:
    """Word a failure to load `what`. `offline` says how to do without the hub."""
    try:
        yield
    except BadInputError:
        raise
    except Exception as error:  # the hub's client has no one base class for its failures
        raise BadInputError(f"cannot load {what} {name}: {_cause(error, name, offline)}") from None


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def _cause(error: BaseException, name: str, offline: str) -> str:
    from huggingface_hub import errors

    unknown = "no folder has that name, and the Hugging Face hub"
    private = "Check its spelling; a private model needs `hf auth login`"
    causes: dict[type[BaseException], str] = {
        errors.GatedRepoError: f"it is gated. Accept its terms at huggingface.co/{name}, and "
        "then run `hf auth login`",
        errors.RevisionNotFoundError: "it has no such model.revision",
        errors.RepositoryNotFoundError: f"{unknown} has no such model. {private}",
        errors.HFValidationError: "no folder has that name, and it is no hub id (OWNER/NAME)",
        errors.HfHubHTTPError: f"{unknown} refuses it or fails. {private}. Or {offline}",
        errors.LocalEntryNotFoundError: f"{unknown} cannot be reached. Without it, {offline}",
    }
    for kind, cause in causes.items():
        if any(isinstance(link, kind) for link in _chain(error)):
            return cause
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs Python code from its own repository, which Undrift never runs"
    if "no file named model.safetensors" in text or "a file named model.safetensors" in text:
        return (
            "it has no safetensors weights, and .bin files are pickles, which can run code. If "
            "you trust them, write a folder with save_pretrained() and use that"
        )
    return f"{type(error).__name__}: {text[:200]}"
