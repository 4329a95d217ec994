"""Trace a predictor's networks, and its rule for mixing them, into an ONNX graph."""

import copy
import inspect
import io
import logging
import warnings

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from conf import schema
from conf.errors import BadInputError
from task.export import LOST_WEIGHTS, Exported
from task.models.outputs import predictions
from task.models.weights import Weights
from task.objectives.survival import Survival
from task.predictor import Predictor
from task.training.pixels import Pixels
from task.training.trainer import Trainer

OPSET = 20
"""The first that matches strings against patterns."""
MAX_BYTES = 2**31 - 2**26
"""What one ONNX file holds, less room for the graph."""


class _Answering(nn.Module):
    """`Predictor.outputs` and the Objective's answer, as one module."""

    def __init__(self, predictor: Predictor, trainer: Trainer, pixels: Pixels | None) -> None:
        super().__init__()
        self.predictor, self.objective, self.pixels = predictor, trainer.objective, pixels
        self.models = nn.ModuleList(_with_weights(trainer, w) for w in predictor.models)
        self.gate, self.left_out = None, set[str]()
        if predictor.gate is not None:
            self.gating = trainer.with_classes(len(self.models))
            self.gate = _with_weights(self.gating, predictor.gate)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        inputs = self.pixels(inputs, None) if self.pixels else inputs
        each = [predictions(model(inputs), self.objective).float() for model in self.models]
        outputs, gate = each[0], None
        if self.gate is not None:
            gate = predictions(self.gate(inputs), self.gating.objective).float()
        if len(each) > 1:
            outputs = self.predictor.mixed(self.objective, torch.stack(each), gate)
        return {k: v for k, v in self.objective.answer(outputs).items() if k not in self.left_out}


def _with_weights(trainer: Trainer, weights: Weights) -> nn.Module:
    trainer.layout.write(weights)
    return copy.deepcopy(trainer.model)


def trace(exported: Exported) -> onnx.ModelProto:
    """Return a model with one input, which is what the run's network reads before any scaling."""
    config, task = exported.config, exported.config.task
    trainer = Trainer.for_run(config.training, exported.signature, "cpu", model=exported.model)
    pixels = Pixels(task.center) if isinstance(task, schema.Pictures) else None
    module = _Answering(exported.predictor or Predictor([trainer.initial]), trainer, pixels).eval()
    if not exported.has_probabilities:
        module.left_out.add("probabilities")
        logging.getLogger("undrift").warning("There are no probabilities: %s", LOST_WEIGHTS)
    if isinstance(trainer.objective, Survival):
        trainer.objective.explain_times()
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > MAX_BYTES:
        raise BadInputError(f"the weights take {size:,} bytes, and an ONNX file {MAX_BYTES:,}")
    is_own = isinstance(config.model, schema.CustomModel)
    buffer = io.BytesIO()
    try:
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = _made_up(module, exported.signature.shape)
            names = list(module(rows[:2]))
            # The newer exporter needs two more packages, and many times as long.
            torch.onnx.export(
                module,
                (rows[:2],),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=["features"],
                output_names=names,
                dynamic_axes={name: {0: "rows"} for name in ("features", *names)},
            )
    except Exception as error:  # a user's code may raise anything, and so may tracing it
        raise BadInputError(f"the model cannot be exported to ONNX: {_brief(error)}") from None
    model = onnx.load_from_string(buffer.getvalue())
    if is_own:
        _check(model, module, rows[2:])
        own_file = inspect.getfile(type(exported.model))
        for doubt in caught:
            if doubt.category is torch.jit.TracerWarning and doubt.filename == own_file:  # type: ignore[attr-defined]
                logging.getLogger("undrift").warning(
                    "%s, line %d, may decide by the values of a batch, and the ONNX file always "
                    "decides as for one dummy batch. Compare it with `undrift predict`",
                    *(doubt.filename, doubt.lineno),
                )
    return model


def _made_up(module: _Answering, shape: list[int]) -> Tensor:
    random = torch.Generator().manual_seed(0)
    if module.pixels:
        return torch.randint(256, (5, *shape), generator=random).float()
    rows = torch.randn((5, *shape), generator=random)
    try:
        module(rows)
    except RuntimeError:  # a user's model may look whole numbers up
        return (rows > 0).long()
    return rows


def _check(model: onnx.ModelProto, module: _Answering, rows: Tensor) -> None:
    """Tracing records one pass, so try other rows, and another number of them."""
    with torch.no_grad():
        expected = [answer.numpy() for answer in module(rows).values()]
    try:
        found = ReferenceEvaluator(model).run(None, {"features": rows.numpy()})
    except NotImplementedError as error:
        logging.getLogger("undrift").warning("The ONNX file is unchecked: %s", _brief(error))
        return
    except Exception:  # such as a shape that tracing has fixed
        found = [np.empty(0)] * len(expected)
    for one, other in zip(found, expected, strict=True):
        if np.shape(one) != other.shape or not np.allclose(one, other, 1e-3, 1e-4):
            raise BadInputError(
                "the model cannot be exported to ONNX: traced on one batch, it answers another "
                "wrongly. Its forward must not branch on values, call len() or leave PyTorch"
            )


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
