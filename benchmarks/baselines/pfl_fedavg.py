"""FedAvg in pfl-research, on the same tensors as Flower. The argument is the settings, as JSON."""

import functools
import json
import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from plain_models import build, scaled, test
from safetensors.torch import load_file
from torch import Tensor, nn

settings = json.loads(sys.argv[1])
data = load_file(settings["data"])


class Classifier(nn.Sequential):
    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Any]:
        return {}  # no side scores a client's training rows


class Test(TrainingProcessCallback):  # type: ignore[misc]
    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        test(model, data)
        return False, Metrics()


def rows_of(client: int) -> Dataset:
    rows = data[f"rows {client}"]
    rows = rows[torch.randperm(len(rows))]
    return Dataset((scaled(data["inputs"][rows]), data["labels"][rows]))


torch.manual_seed(0)  # every process must start from the same weights
model = Classifier(build(settings["model"], data["inputs"][0].numel()))
sampler = get_user_sampler("minimize_reuse", list(range(settings["clients"])))
local_sgd = functools.partial(
    torch.optim.SGD, momentum=settings["momentum"], weight_decay=settings["weight_decay"]
)
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=settings["rounds"],
        evaluation_frequency=settings["rounds"],
        train_cohort_size=round(settings["fraction"] * settings["clients"]),
        val_cohort_size=0,
    ),
    SimulatedBackend(FederatedDataset(rows_of, sampler), None, [WeightByDatapoints()]),
    PyTorchModel(model, local_sgd, torch.optim.SGD(model.parameters(), 1.0)),
    NNTrainHyperParams(
        local_num_epochs=settings["epochs"],
        local_learning_rate=settings["lr"],
        local_batch_size=settings["batch_size"],
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Test()],
    send_metrics_to_platform=False,
)
