"""What the submitit launchers do with dead jobs, GPUs, long arrays and time limits."""

import os
import pickle
from pathlib import Path

import pytest
import submitit
import torch

from conf.errors import BadInputError
from undrift.experiments import submitting
from undrift.experiments.launching import Launcher


def launcher(name, *settings):
    given = [f"hydra/launcher={name}", *(f"hydra.launcher.{setting}" for setting in settings)]
    return Launcher(given, 1, Path("logs").resolve())


def test_a_dead_job_costs_no_other_and_each_gets_a_gpu_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 1, raising=False)

    def job(number):
        return os.environ["CUDA_VISIBLE_DEVICES"] if number else os._exit(9)

    dead, *others = launcher("submitit_local").launch(job, [0, 1, 2])
    assert "its process died" in str(dead)
    assert others == ["7", "5"]
    with pytest.raises(BadInputError, match="gpus_per_node=3, but PyTorch sees 2"):
        launcher("submitit_local", "gpus_per_node=3")


def test_slurm_gets_each_job_once_in_arrays_that_fit_and_requeue(monkeypatch, tmp_path):
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncat "$1" >> submitted\necho Submitted batch job $$\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(submitting, "MOST_IN_ARRAY", 3)

    def results(job):
        task = pickle.loads(job.paths.submitted_pickle.read_bytes())
        assert task._timeout_countdown == 20
        again = task.function.checkpoint(*task.args)
        if task.args == (0,):
            raise submitit.core.utils.UncompletedJobError
        return [again.function(*again.args)]

    monkeypatch.setattr(submitit.SlurmJob, "results", results)
    dead, *others = launcher("submitit_slurm", "partition=short").launch(abs, range(5))
    script = Path("submitted").read_text()
    assert (isinstance(dead, Exception), others) == (True, [1, 2, 3, 4])
    assert [script.count(f"--array=0-{last}") for last in (2, 1)] == [1, 1]
    assert script.count("--partition=short") == 2


def test_a_diverged_trial_need_not_count_as_a_failure(cli):
    settings = ["local.lr=1e12", "rounds=2", "clients=2"]
    status, printed = cli("run", "--may-diverge", *settings)
    assert (status, "training diverged" in printed) == (0, True)
    assert cli("run", *settings)[0] == 1
    assert cli("run", "--may-diverge", "rounds=-1")[0] == 2
