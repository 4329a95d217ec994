"""FedAvg as a Flower user would write it: Flower's strategy, a DataLoader and torch.optim.SGD.

Its data are ready tensors with Undrift's own split, so it pays for no decoding.
"""

import functools
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from plain_models import build, scaled, test
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

server = ServerApp()
client = ClientApp()
load = functools.cache(load_file)


@client.train()
def train(message: Message, context: Context) -> Message:
    settings: Any = context.run_config
    data = load(settings["data"])
    rows = data[f"rows {context.node_config['partition-id']}"]
    model = build(settings["model"], data["inputs"][0].numel())
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    examples = TensorDataset(scaled(data["inputs"][rows]), data["labels"][rows])
    optimiser = torch.optim.SGD(
        model.parameters(),
        settings["lr"],
        settings["momentum"],
        weight_decay=settings["weight_decay"],
    )
    for _ in range(settings["epochs"]):
        for inputs, labels in DataLoader(examples, settings["batch_size"], shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    content = RecordDict(
        {
            "arrays": ArrayRecord(model.state_dict()),
            "metrics": MetricRecord({"num-examples": len(rows)}),
        }
    )
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    settings: Any = context.run_config
    data = load(settings["data"])
    model = build(settings["model"], data["inputs"][0].numel())

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": test(model, data)})

    cohort = round(settings["fraction"] * settings["clients"])
    strategy = FedAvg(settings["fraction"], 0.0, cohort, min_available_nodes=settings["clients"])
    strategy.start(grid, ArrayRecord(model.state_dict()), settings["rounds"], evaluate_fn=evaluate)
