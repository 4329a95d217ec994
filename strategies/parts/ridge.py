"""Ridge regression from sums over rows, which are the same however the rows are split.

    minimise  sum of weight * |z W + b - t|²  +  penalty * |W|²

PyTorch does the linear algebra, since the run's `threads` fixes its rounding and not NumPy's.
"""

from dataclasses import dataclass

import numpy as np
import torch

from task.files import Arrays

PENALTIES = 10 ** torch.arange(-9, 2.1, 0.25, dtype=torch.float64)
"""Those that are tried, as shares of the largest eigenvalue of the features' scatter."""


@dataclass(frozen=True)
class Solution:
    rows: np.ndarray
    """W, and then b."""
    penalty: float
    means: np.ndarray
    """Of the targets."""
    explained: float
    """The share of the targets' variance that it would explain in new rows."""
    leverage: float
    """How much of a row's own target is in its fitted value, on average."""


def solve(sums: Arrays, penalty: float | None, has_bias: bool, least: float = 0) -> Solution:
    """With no `penalty`, generalised cross-validation picks among `PENALTIES` from `least` up."""
    cross = torch.from_numpy(sums["cross"])
    lower = np.zeros((len(cross), len(cross)))
    lower[np.tri(len(cross), dtype=bool)] = sums["products"]
    products = torch.from_numpy(lower)
    count, means = float(products[-1, -1]), cross[-1] / products[-1, -1]
    # The bias is not penalised, which comes to centring the features and the targets.
    centre, level = products[-1, :-1] / count * has_bias, means * has_bias
    scatter = products[:-1, :-1].addr_(centre, centre, alpha=-count)
    values, vectors = torch.linalg.eigh(scatter, "L")
    values = values.clamp(min=0)
    along = vectors.T @ (cross[:-1] - count * centre.outer(level))
    total = float(sums["squares"][0] - count * level @ level)

    tried = PENALTIES[PENALTIES.ge(least)] * (float(values[-1]) or 1)
    if penalty is not None:
        tried = tried.new_tensor([penalty])
    shrunk = values + tried[:, None]
    residuals = total - ((shrunk + tried[:, None]) / shrunk**2) @ along.square().sum(1)
    freedom = count - has_bias - (values / shrunk).sum(1)
    errors = (residuals.clamp(min=0) * (count / freedom) ** 2).where(freedom >= 1, torch.inf)
    best = len(tried) - 1 - int(errors.flip(0).argmin())  # of equals, the strongest

    matrix = vectors @ (along / shrunk[best, :, None])
    return Solution(
        torch.vstack([matrix, level - centre @ matrix]).numpy(),
        float(tried[best]),
        means.numpy(),
        max(0.0, 1 - float(errors[best]) / total) if total > 0 else 0.0,
        1 - max(1.0, float(freedom[best])) / max(1.0, count),
    )
