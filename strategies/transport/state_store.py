"""A client's state on its own disk, one version for each round that wrote it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from conf.errors import RunFailedError
from task.export import PREDICTOR
from task.files import DamagedError, State, load_state, remove_partial_files, save_state
from task.predictor import Predictor


class StateLostError(RunFailedError):
    """The version that the server accepted is no longer on the client's disk."""

    client = -1


@dataclass(frozen=True)
class StateStore:
    """The server names the version to load, so one that it never accepted never counts."""

    folder: Path

    @classmethod
    def of(cls, root: str | Path, client: int) -> Self:
        """`root` is the run folder, or a site's folder for the run."""
        return cls(Path(root, "clients", str(client)))

    def load(self, version: int) -> State:
        """Return the state written in round `version`; 0 is the empty state."""
        try:
            return load_state(self._path(version)) if version else {}
        except (FileNotFoundError, DamagedError):
            raise StateLostError(
                f"its state from round {version} is missing or damaged ({self._path(version)})"
            ) from None

    def save(self, version: int, state: State) -> None:
        save_state(self._path(version), state)

    def keep_predictor(self, server_round: int, predictor: Predictor) -> None:
        save_state(self.folder / PREDICTOR, predictor.sections() | {"round": server_round})

    def predictor(self, server_round: int) -> Predictor | None:
        """Return the predictor that the last evaluation left, if that was of this round."""
        stored = load_state(self.folder / PREDICTOR) if (self.folder / PREDICTOR).exists() else {}
        return Predictor.from_sections(stored) if stored.get("round") == server_round else None

    def prune(self, accepted: int, before: int) -> None:
        """Delete the versions before round `before`, but for the accepted one.

        The server writes its checkpoint before it names a version, so no resume needs them.
        """
        if not self.folder.is_dir():
            return
        remove_partial_files(self.folder)
        for path in self.folder.glob("round-*.safetensors"):
            if accepted != int(path.stem.removeprefix("round-")) < before:
                path.unlink(missing_ok=True)

    def _path(self, version: int) -> Path:
        return self.folder / f"round-{version}.safetensors"
