"""`undrift run -m`: every job that is not yet done, on any launcher."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf import migrations
from conf.compose import compose_jobs
from conf.errors import BadInputError, UndriftError, plain_memory_errors
from conf.overrides import Overrides, as_arguments
from conf.schema import Config
from conf.validation import flatten
from server_app.observers.console import describe_summary, show_log
from server_app.startup.resuming import identity
from server_app.startup.simulation import Checked, check_simulation
from server_app.storage.run_folder import RunFolder
from strategies.transport.protocol import code_digest
from task.files import write_atomically
from task.loading.data import loading_once
from task.targets import own_digest
from undrift.engines.running import run_or_resume
from undrift.experiments.launching import Launcher
from undrift.report.gathering import REFUSAL, TRIALS

NAME_LENGTH = 100


@dataclass(frozen=True)
class Job:
    config: Config
    """Its `out` is the job's folder."""
    title: str


@loading_once()
def run_all(jobs: Sequence[Overrides], launcher: Sequence[str] = ()) -> tuple[Path, int]:
    """Return the multirun's folder, and the exit status: 0 if every job completed."""
    root, planned = plan(jobs, check_simulation)
    cores = max(job.config.workers * job.config.threads for job in planned)
    launching = Launcher(launcher, cores, root / ".launcher")
    work, waiting = functools.partial(_run_here, planned, sys.path), still_to_run(planned)
    status = 0
    while waiting:
        try:
            with launching.cluster([planned[n].config for n in waiting], root) as cluster:
                if cluster:
                    sent = [cluster.submit(work, n, planned[n].config) for n in waiting]
                    ended: Sequence[object] = [job.exception() or job.result() for job in sent]
                else:
                    ended = launching.launch(work, waiting)
        except BadInputError:
            raise
        except Exception as error:  # a job's process died, and took the launcher's batch with it
            print(
                f"The launcher stopped: {(str(error).strip() or repr(error)).splitlines()[0]}",
                file=sys.stderr,
            )
            unstarted = [n for n in waiting if not Path(str(planned[n].config.out)).exists()]
            goes_on = launching.name == "joblib" and len(unstarted) < len(waiting)
            status, waiting = 1, unstarted if goes_on else []  # Slurm still has its queued jobs
            continue
        outcomes = [
            end if isinstance(end, tuple) else (1, f"{planned[number].title}: failed: {end}")
            for number, end in zip(waiting, ended, strict=True)
        ]
        if launching.name not in ("basic", "joblib"):  # their own output went to their logs
            print(*(line for _, line in outcomes), sep="\n")
        return root, max(status, *(job_status for job_status, _ in outcomes))
    return root, status


def still_to_run(jobs: Sequence[Job]) -> list[int]:
    waiting = []
    for number, job in enumerate(jobs):
        if (summary := RunFolder(str(job.config.out)).summary() or {}).get("status") == "completed":
            print(f"{job.title}: done before, {describe_summary(summary)}")
        else:
            waiting.append(number)
    return waiting


def _run_here(jobs: Sequence[Job], import_path: list[str], number: int) -> tuple[int, str]:
    sys.path += [folder for folder in import_path if folder not in sys.path]
    show_log(logging.WARNING)
    return run_job(jobs[number], run_or_resume)


def run_job(
    job: Job, train: Callable[[Config], dict[str, Any]], *ending_all: type[Exception]
) -> tuple[int, str]:
    """Return its exit status, and the line that was printed. Only `ending_all` are raised."""
    try:
        with plain_memory_errors():
            status, outcome = 0, describe_summary(train(job.config))
    except ending_all:
        raise
    except UndriftError as error:
        status, outcome = error.exit_status, f"failed: {error.with_notes()}"
    except Exception as error:  # most likely a fault in a strategy's own code
        traceback.print_exc()
        status, outcome = 1, f"failed: {error!r}"
    if not (folder := RunFolder(str(job.config.out))).holds_run():
        with contextlib.suppress(OSError):
            write_atomically(folder.path / REFUSAL, outcome)
    print(line := f"{job.title}: {outcome}", flush=True)
    return status, line


def plan(jobs: Sequence[Overrides], check: Callable[[Config], Checked]) -> tuple[Path, list[Job]]:
    if jobs[0].get("resume"):
        raise BadInputError("resume takes one run; to go on with a multirun, repeat its command")
    keys = dict.fromkeys(key for job in jobs for key in job)
    swept = [key for key in keys if any(job.get(key) != jobs[0].get(key) for job in jobs)]
    composed, identities = compose_jobs(jobs), []
    if rules := rules_of_earlier_runs(jobs[0].get("out"), (c for _, c in composed), keys):
        composed = compose_jobs([rules | job for job in jobs])
    for _, config in composed:
        checked = check(config.model_copy(update={"out": None}))
        counted = config.model_copy(update={"clients": checked.clients})
        identities.append(identity(counted, own_digest(config.code_targets), checked.fingerprint))
    root = Path(composed[0][1].out or default_folder("multirun", identities))
    RunFolder(root).refuse_if_taken()

    earlier = defaultdict(list)
    for path in sorted(root.glob("*/config.yaml")):
        stored = RunFolder(path.parent).read()
        found = identity(stored.config, stored.own_code, stored.participants.fingerprint)
        if found not in identities:
            raise BadInputError(
                f"{path.parent} already holds a run whose settings, data or code this command "
                "does not have; choose another out"
            )
        earlier[found].append(path.parent)
    planned = []
    for number, ((applied, config), key) in enumerate(zip(composed, identities, strict=True)):
        words = [f"{name}={applied[name]}" for name in swept if name in applied]
        folder = root / re.sub(r"[^\w=.+-]", "_", "-".join([str(number), *words]))[:NAME_LENGTH]
        while RunFolder(folder).holds_run() and not earlier[key]:  # another job's, from before
            folder = folder.with_name(f"{folder.name}+")
        folder = earlier[key].pop(0) if earlier[key] else folder
        title = f"[{number + 1}/{len(composed)}] {' '.join(words)}"
        planned.append(Job(placed(config, folder, root), title))
    return root, planned


def rules_of_earlier_runs(
    out: object, configs: Iterable[Config], given: Collection[str]
) -> Overrides:
    """Return the defaults of the release that began `out`, so that new runs compare with its."""
    root = Path(str(out)).expanduser()
    paths = itertools.chain(root.glob("*/config.yaml"), root.glob(f"{TRIALS}/*/config.yaml"))
    runs = [RunFolder(path.parent).read() for path in paths] if out else []
    old = [flatten(run.config.model_dump()) for run in runs if run.first_format < 3]
    of_format_1 = {
        key: value
        for key, value in migrations.FORMAT_1_DEFAULTS.items()
        if any(run.get(key) == value for run in old)
    }
    return earlier_defaults(configs, given, of_format_1) if old else {}


def earlier_defaults(
    configs: Iterable[Config], given: Collection[str], more: Overrides | None = None
) -> Overrides:
    """Return, and announce, the settings that were not `given` and whose default has changed."""
    changed = migrations.differing(
        migrations.FORMAT_2_DEFAULTS | (more or {}),
        (flatten(config.model_dump()) for config in configs),
    )
    if rules := {key: value for key, value in changed.items() if key not in given}:
        logging.getLogger("undrift").warning(
            "An earlier release began this folder, so it goes on with %s. For today's defaults, "
            "choose another out",
            " ".join(as_arguments(rules)),
        )
    return rules


def placed(config: Config, folder: Path, root: Path) -> Config:
    """Return the config of one job, whose wandb run is grouped with the others below `root`."""
    wandb = config.wandb.model_copy(update={"group": config.wandb.group or root.name})
    return config.model_copy(update={"out": str(folder), "wandb": wandb})


def default_folder(label: str, described: object) -> Path:
    """Name a folder after the work and the code, so that only the very same command finds it."""
    text = json.dumps([described, code_digest()])
    return Path("runs", f"{label}-{hashlib.sha256(text.encode()).hexdigest()[:8]}").resolve()
