"""One ONNX file that goes from raw columns or pixels to what `undrift predict` answers."""

import json
from pathlib import Path

import onnx
from onnx import compose, helper

from conf import schema
from conf.errors import BadInputError
from conf.validation import listed
from task.export import Exported
from task.files import write_atomically
from task.objectives.lookup import require
from undrift.export.onnx_inputs import Graph, add_inputs
from undrift.export.onnx_network import trace

PREFIX = "undrift/"
"""Keeps the graph's own names apart from those of users' columns."""


def write(exported: Exported, out: Path) -> str:
    """Return a line that says how to call the file."""
    task, signature = exported.config.task, exported.signature
    if isinstance(task, schema.Tokenised):
        raise BadInputError(
            f"task={task.name} cannot be exported to ONNX, which has no tokenizer; "
            "tables and images can"
            + ". Try --format huggingface"
            * isinstance(exported.config.model, schema.Transformer)
        )
    require(task, "answer", "ONNX export", "its prediction as tensors")
    model = trace(exported)
    answers = [output.name for output in model.graph.output]
    compose.add_prefix(model, PREFIX, rename_outputs=False, inplace=True)
    traced, [entry] = model.graph, model.graph.input

    graph = Graph(f"{PREFIX}inputs/")
    features = add_inputs(graph, task, signature, entry.type.tensor_type.elem_type)
    names = [given.name for given in graph.inputs]
    for name in set(names) & set(answers):
        raise BadInputError(f"the column '{name}' has the name of the ONNX output; rename it")
    nodes = [*graph.nodes, helper.make_node("Identity", [features], [entry.name]), *traced.node]
    traced.ClearField("node")
    traced.node.extend(nodes)
    traced.ClearField("input")
    traced.input.extend(graph.inputs)
    traced.initializer.extend(graph.constants)
    model.producer_name, model.producer_version = "undrift", ""
    if signature.classes:
        helper.set_model_props(model, {"classes": json.dumps(signature.classes)})
    onnx.checker.check_model(model)
    write_atomically(out, model.SerializeToString())
    more = f" and {len(names) - 8:,} more" * (len(names) > 8)
    wide = [i.name for i in graph.inputs if i.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE]
    more += f". As float64: {listed(wide)}" * bool(wide)
    return f"Inputs: {', '.join(names[:8])}{more}. Output: {', '.join(answers)}"
