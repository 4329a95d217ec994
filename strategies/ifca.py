"""IFCA (Ghosh et al., 2020): a client trains whichever of K models has its lowest loss."""

import numpy as np

from strategies.families.clustered import Choosing, ChoosingClient
from task.files import State
from task.models.weights import Layout


class Ifca(Choosing):
    client = ChoosingClient

    def initial_state(self) -> State:
        draws = (self.plan.trainer.build(None, k) for k in range(1, self.settings.clusters))
        models = [
            self.weights,
            *(Layout(model, self.plan.trainer.layout.structure).read() for model in draws),
        ]
        return {"models": np.stack([model.floats() for model in models])}
