"""SCAFFOLD against FedAvg where its plain rule collapses: LeNet, and two labels for each client.

    python benchmarks/two_labels.py --fashion FOLDER [KEY=VALUE...]

A run that is already in `--out` is not run again, so it can be stopped and continued.
"""

import argparse
import logging
from pathlib import Path

from study import Study, cell, show

PROBLEMS = {
    "short": "experiment=niid_bench_two_labels local.steps=150 local.batch_size=16 rounds=15",
    "defaults": "task=fashion_mnist partition=classes",
}
COMMON = "task.path={fashion} eval_every=5"


def row(study: Study, settings: str, seeds: list[int]) -> list[str]:
    runs = [study.run(f"{settings} seed={seed}") for seed in seeds]
    scores = [run.summary if run.summary["status"] == "completed" else {} for run in runs]
    each = (f"{100 * s['test_accuracy']:.1f}" if s else "diverged" for s in scores)
    acted = (sum("uncorrected_share" in line for line in run.metrics) for run in runs)
    mean = cell(settings, scores, "test_accuracy") if len(seeds) > 1 else ""
    return [mean, ", ".join(each), ", ".join(map(str, acted))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--fashion", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*PROBLEMS])
    parser.add_argument("--strategies", nargs="+", default=["scaffold", "fedavg"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[*range(5)])
    parser.add_argument("--out", type=Path, default=Path("runs/two_labels"))
    given = parser.parse_args()
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    study, common = Study(given.out, {"fashion": given.fashion}), [COMMON, *given.settings]
    rows = (
        [problem, f"`{strategy}`", *row(study, settings, given.seeds)]
        for problem in given.problems
        for strategy in given.strategies
        for settings in [" ".join([PROBLEMS[problem], f"strategy={strategy}", *common])]
    )
    show(["", "", "Accuracy", "Each seed", "Rounds in which the safeguard acted"], rows)


if __name__ == "__main__":
    main()
