"""`task=regression`: matrix least squares with a known optimum.

Site i has the loss |A_i X - B_i|² / (2 * 60) + 0.05 |X|². Its rows of A_i are standard normal,
shifted by one vector of its own, and B_i = A_i (X_0 + 0.5 E_i).
"""

import numpy as np

from conf.schema import Regression
from task.data.examples import Corpus, Examples
from task.data.signature import Column, Signature
from task.seeds import stream

FEATURES, OUTPUTS, ROWS = 40, 3, 60
RIDGE = 0.1
"""The penalty's gradient is RIDGE * X."""


def make_regression(task: Regression, seed: int) -> Corpus:
    random = stream(seed, "regression")
    shifts = task.heterogeneity * random.normal(size=(task.sites, 1, FEATURES))
    truths = random.normal(size=(FEATURES, OUTPUTS))
    truths = truths + 0.5 * random.normal(size=(task.sites, FEATURES, OUTPUTS))
    splits = {}
    for split in ("train", "test"):
        inputs = shifts + random.normal(size=(task.sites, ROWS, FEATURES))
        splits[split] = Examples(
            inputs.reshape(-1, FEATURES).astype(np.float32),
            (inputs @ truths).reshape(-1, OUTPUTS),
            sites=np.arange(task.sites).repeat(ROWS),
        )
    targets = [Column(name=f"y{output}") for output in range(OUTPUTS)]
    return Corpus(splits, Signature(classes=[], shape=[FEATURES], targets=targets))


def distance_to_optimum(weights: np.ndarray, train: Examples) -> float:
    """Return |X - X*| / |X*| for a linear model's flat weights."""
    inputs, targets = train.take().inputs.astype(np.float64), train.labels
    curvature = inputs.T @ inputs / len(inputs) + RIDGE * np.eye(FEATURES)
    optimum = np.linalg.solve(curvature, inputs.T @ targets / len(inputs)).T.ravel()
    return float(np.linalg.norm(weights - optimum) / np.linalg.norm(optimum))
