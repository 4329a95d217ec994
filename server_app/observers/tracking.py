"""Weights & Biases: one wandb run for each of ours, written by the server alone."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from conf.schema import Config
from server_app.observers.observer import Observer
from server_app.storage.progress import Record
from server_app.storage.run_folder import RunFolder, StoredRun
from task.export import PREDICTOR, TOKENIZER

log = logging.getLogger("undrift")

START_SECONDS = 15
UPLOAD_SECONDS = 300
MODEL_FILES = ("model.json", "model.safetensors", PREDICTOR, TOKENIZER)
_COSTS = ("bytes_up", "bytes_down", "eval_bytes", "examples", "seconds")


@contextlib.contextmanager
def tracked(run: StoredRun, folder: RunFolder) -> Iterator[list[Observer]]:
    """Yield the observers that write to wandb. Nothing that wandb does can fail the run."""
    tracker = None
    for mode in {"online": ("online", "offline"), "offline": ("offline",)}.get(
        run.config.wandb.mode, ()
    ):
        with _as_warning(f"could not start {mode}"):
            tracker = tracker or _start(run, folder, mode)
    if tracker is None:
        yield []
        return

    # Traffic and time show the size of a secret cohort, and wandb stamps each line with its time.
    is_secret, held = not run.config.egress.shows_cohorts, list[Record]()

    def numbers(record: Record) -> Record:
        return {k: v for k, v in _numbers(record).items() if not (is_secret and k in _COSTS)}

    def send(record: Record) -> None:
        tracker.log(numbers(record), step=record["round"], commit=True)

    def observe(config: Config, record: Record) -> None:
        (held.append if is_secret else send)(record)

    try:
        yield [observe]
    finally:
        summary = folder.summary() or {}
        is_complete = summary.get("status") == "completed"
        with _as_warning("could not take the results"):
            for record in held:
                send(record)
            tracker.summary.update(numbers(summary) | {"status": summary.get("status")})
            if is_complete:
                _attach_results(tracker, run, folder, summary)
        with _as_warning("could not finish"):
            tracker.finish(exit_code=0 if is_complete else 1)


def _start(run: StoredRun, folder: RunFolder, mode: Any) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # slow to import

    # wandb.init would wait at a terminal's prompt for a key.
    if mode == "online" and not wandb.login(timeout=1):
        raise PermissionError("no API key; run `wandb login`")
    config = run.config
    return wandb.init(
        mode=mode,
        project=config.wandb.project,
        entity=config.wandb.entity,
        group=config.wandb.group,
        name=folder.path.name,
        id=os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else run.run_id,
        resume="allow",
        reinit="create_new",
        dir=folder.path,
        config=config.model_dump(exclude={"out", "resume", "wandb"}),
        settings=wandb.Settings(
            silent=True,
            console="off",
            x_disable_stats=not config.egress.shows_cohorts,
            init_timeout=START_SECONDS,
            finish_timeout=UPLOAD_SECONDS,
        ),
    )


def _attach_results(tracker: Any, run: StoredRun, folder: RunFolder, summary: Record) -> None:
    import wandb

    own, last = summary["personal_by_client"], (folder.metrics() or [{}])[-1]
    noted = [key for key in ("reliability", "weight", "clusters") if key in last]
    sites, participants = summary.get("sites") or {}, run.participants
    scored = list(dict.fromkeys(key for site in sites.values() for key in _numbers(site)))
    rows = [
        [
            *(client, count, own.get(str(client))),
            *(last[key].get(str(client)) for key in noted),
            participants.name_of(client),
            *(sites.get(participants.name_of(client), {}).get(key) for key in scored),
        ]
        for client, count in participants.rows().items()
    ]
    columns: list[str | int] = ["client", "examples", "personal_score", *noted, "site", *scored]
    # Logging it would use up the step of a round that a resume may add.
    tracker.summary["per_client"] = wandb.Table(columns=columns, data=rows)
    artifact = wandb.Artifact(f"model-{run.run_id}", type="model")
    for path in filter(os.path.exists, (folder.path / name for name in MODEL_FILES)):
        artifact.add_file(str(path))
    tracker.log_artifact(artifact)


def _numbers(record: Record) -> Record:
    return {key: value for key, value in record.items() if isinstance(value, int | float)}


@contextlib.contextmanager
def _as_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("wandb %s: %s", what, (str(error) or repr(error)).splitlines()[0])
