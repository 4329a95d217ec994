"""DP-SGD's gradient (Abadi et al., 2016): sample rows, clip each one's gradient, add noise."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from task.data.examples import Examples
from task.training.clipping import Clipping
from task.training.noise import Noise, secret_stream
from task.training.passes import Passes


@dataclass(frozen=True)
class DpSgd:
    """For one call of training. A secret that served two would give away their difference."""

    rate: float
    """Each row's chance to be in a step."""
    clip: float
    noise: float
    secret: bytes = field(repr=False)
    rows: int | None = None
    """The public number of rows, where the true one is secret."""

    def stream(self, purpose: str) -> np.random.Generator:
        return secret_stream(self.secret, purpose)

    def gradients(self, passes: Passes, examples: Examples) -> Iterator[list[Tensor]]:
        """Yield each step's gradient, at the weights that the model then holds.

        Its divisor is the expected batch, since the real one is secret.
        """
        random, count = self.stream("batches"), len(examples)
        share = 1 / (self.rate * (self.rows or count))
        clipping = Clipping(passes, self.clip, share)
        noise = Noise(self.secret, self.noise * self.clip * share)
        weights = passes.layout.tensors()
        for totals in noise.like([weights[n] for n in passes.unfrozen]):
            rows = random.choice(count, random.binomial(count, self.rate), False, shuffle=False)
            clipping.add_to(totals, examples, rows)
            yield totals
