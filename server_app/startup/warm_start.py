"""`init`: start from an earlier run's model, with its labels and scaling, or from a file."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from conf.errors import BadInputError
from conf.schema import Config, DataSettings, Is, Task, schema_of
from conf.settings import keys
from server_app.nodes.participants import Participants
from server_app.storage.models import open_model
from server_app.storage.run_folder import RunFolder, StoredRun
from task.data.signature import OTHER, Signature, key
from task.export import INITIAL, described, read_tensors, write_tensors
from task.loading.pooling import load_all
from task.loading.shares import GROUPED

log = logging.getLogger("undrift")


@dataclass(frozen=True)
class Earlier:
    """What is known of the run behind `init`."""

    path: Path
    signature: Signature

    def check_overlap(self, config: Config, participants: Participants) -> None:
        """Refuse to test on rows that the earlier model was trained on."""
        if not (folder := RunFolder(self.path)).holds_run():
            return
        before = folder.read()
        splits = {
            own.fingerprint.removesuffix(GROUPED) for own in (before.participants, participants)
        }
        if len(splits) > 1 and _was_parted(before, config, participants):
            raise BadInputError(
                "init was trained on a split of these data that parted ids or copies, so it has "
                "seen rows that this run would test; train anew"
            )
        if before.participants.source != participants.source or len(splits) == 1:
            return
        then = replace(config.data, seed=before.config.data.seed, fold=before.config.fold)
        if then != config.data and (
            participants.site_fingerprints or not _tests_alike(then, config.data)
        ):
            raise BadInputError(
                "init was trained on another split of these data, so it has seen rows that this "
                f"run would test; give split_seed={then.seed} fold={then.fold}"
            )
        log.warning("init held out other rows, so it may have seen this run's validation rows")


def _was_parted(before: StoredRun, config: Config, participants: Participants) -> bool:
    """Format 2 kept no ids or copies together, and its digest of the same files is another."""
    then, now = (
        (
            c.task.path,
            c.site_files,
            r.validation_rows + sum(r.class_counts() + r.class_counts(True)),
        )
        for c, r in ((before.config, before.participants), (config, participants))
    )
    is_local = not participants.site_fingerprints
    if (
        before.first_format > 2
        or then != now
        or not is_local
        or getattr(config.task, "group", None)
    ):
        return False
    groups = load_all(config.data).train.groups
    return groups is not None and len(np.unique(groups)) < len(groups)


def _tests_alike(one: DataSettings, other: DataSettings) -> bool:
    """As where a file holds the test rows."""
    return np.array_equal(load_all(one).test.labels, load_all(other).test.labels)


def copy_initial(init: str, task: Task, out: Path) -> Earlier | None:
    """Put the weights in the run folder, so that a resume does not need their source."""
    path = Path(init)
    if path.is_dir():
        exported = open_model(path)
        exported.warn_if_incomplete()
        tensors, folder = exported.model.state_dict(), path
    else:
        try:
            tensors, folder = read_tensors(path), path.parent
        except (OSError, SafetensorError) as error:
            raise BadInputError(
                f"init={init} is no run folder or safetensors file: {error}"
            ) from None
    write_tensors(out / INITIAL, tensors)
    if path.is_dir():
        config, signature = exported.config, exported.signature
    elif (
        path.name in ("model.safetensors", "best.safetensors") and (folder / "model.json").exists()
    ):
        config, signature, _ = described(folder)
    else:
        return None
    for name in (setting.removeprefix("task.") for setting in keys(Is.ENCODING)):
        before, now = getattr(config.task, name, None), getattr(task, name, None)
        if None not in (before, now) and before != now:
            raise BadInputError(f"init was trained with task.{name}={before}, not {now}")
    if schema_of(task) not in (None, schema_of(config.task)):
        log.warning("init brings its own labels, categories and scaling, in place of task.schema's")
    return Earlier(folder, signature)


def check_fit(own: Signature, earlier: Signature) -> None:
    """Refuse data that the earlier model cannot read or has no outputs for."""
    if own.encoding != earlier.encoding:
        raise BadInputError("init was trained with another task.tokenizer or task.max_tokens")
    if unknown := [name for name in own.classes if name not in (*earlier.classes, OTHER)]:
        raise BadInputError(
            f"the data have the label {unknown[0][:40]!r}, which init does not know; "
            f"its labels are {', '.join(earlier.classes[:20])}"
        )
    kinds = {key(column.name): column.categories is None for column in earlier.columns}
    names = [key(column.name) for column in own.columns]
    if (
        len(own.targets) != len(earlier.targets)
        or (not kinds and own.shape != earlier.shape)
        or (kinds and not kinds.keys() & names)
    ):
        raise BadInputError(
            "the examples or their labels are not of the kind that init was trained on"
        )
    for column in own.columns:
        if column.count and kinds.get(key(column.name), column.categories is None) != (
            column.categories is None
        ):
            raise BadInputError(
                f"column '{column.name}' holds numbers in one of init's data and these, and text "
                "in the other; see task.categories"
            )
    for verb, differing in (
        ("does not use", set(names) - kinds.keys()),
        ("finds missing", kinds.keys() - names),
    ):
        if differing:
            log.warning("init %s the columns %s", verb, ", ".join(sorted(differing)))
