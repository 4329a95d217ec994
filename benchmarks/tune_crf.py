"""Tune one set of CRF constants on validation data, across two skews, clean and under attack.

    python benchmarks/tune_crf.py

On clean data alone the search would only learn to turn the rule off.
"""

import itertools
import statistics
import tempfile

import optuna

import undrift

PROBLEM = "model=mlp clients=15 rounds=30 local.epochs=2 eval_every=30 aggregator=crf"
FIRST_GUESS = {
    "bias": 1,
    "cosine_weight": 2,
    "distance_weight": 1,
    "norm_weight": 0.5,
    "coupling": 1,
}
RANGES = {"bias": 6, "cosine_weight": 8, "distance_weight": 4, "norm_weight": 2, "coupling": 1.75}
SEEDS, TRIALS = (100, 101), 20


def objective(trial: optuna.Trial) -> float:
    drawn = {key: trial.suggest_float(key, 0, top, step=0.25) for key, top in RANGES.items()}
    constants, scores = [f"aggregator.{key}={value}" for key, value in drawn.items()], []
    for attack, alpha, seed in itertools.product(("none", "sign_flip"), (0.003, 0.1), SEEDS):
        with tempfile.TemporaryDirectory() as out:
            settings = [*PROBLEM.split(), *constants, f"partition.alpha={alpha}"]
            run = undrift.run(*settings, attack=attack, seed=seed, out=out)
        scores.append(run.summary["val_accuracy"])
    print(
        drawn,
        f"clean {statistics.fmean(scores[:4]):.3f}, attacked {statistics.fmean(scores[4:]):.3f}",
        flush=True,
    )
    return statistics.fmean(scores)


if __name__ == "__main__":
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=6)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(FIRST_GUESS)
    study.optimize(objective, TRIALS)
    print("best", study.best_params)
