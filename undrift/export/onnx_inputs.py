"""A reader's preprocessing, as ONNX operators."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from conf import schema
from task.data import features
from task.data.signature import Column, Signature, key
from task.data.spellings import FALSE, TRUE, Spellings, is_number
from task.readers import images
from task.readers.builtin import digits
from task.readers.tables.marks import Marks

FLOAT32_REACH = 10_000
"""With a mean of more deviations than this, float32 errs by about a thousandth of one."""
_SPACE = r"[\s\pZ]"
_GREY = np.array([19595, 38470, 7471], np.float32) / 65536
"""Pillow's shares of red, green and blue."""


class Graph:
    """Nodes in the making. An argument that is not a name becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def input(self, name: str, kind: int, shape: Sequence[int | str] = ()) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def add(self, operator: str, *arguments: Any, **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in arguments]
        result = f"{self._prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def stack(self, columns: Sequence[str]) -> str:
        return self.add(
            "Concat", *(self.add("Unsqueeze", c, np.array([1], np.int64)) for c in columns), axis=1
        )

    def _constant(self, value: Any) -> str:
        name = f"{self._prefix}constant/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def add_inputs(graph: Graph, task: schema.Task, signature: Signature, kind: int) -> str:
    """Return the name of what the network reads, which has elements of this `kind`."""
    match task:
        case schema.Table():
            return _table(graph, task, signature.columns)
        case schema.Pictures():
            return _pictures(graph, task, signature.shape)
        case schema.Digits():
            pixels = graph.input("pixels", kind, signature.shape)
            return graph.add("Div", pixels, np.float32(digits.BRIGHTEST))
        case _:
            return graph.input("inputs", kind, signature.shape)


def _table(graph: Graph, task: schema.Table, columns: Sequence[Column]) -> str:
    """As `features.encode`: first the numbers, their indicators and the categories, then sorted."""
    numeric = [column for column in columns if column.categories is None]
    kinds = {column.name: _kind_of(column) for column in columns}
    cells = {
        c.name: graph.input(c.title or c.name, helper.np_dtype_to_tensor_dtype(kinds[c.name]))
        for c in columns
    }
    parts, places, end = [], list[int](), 2 * len(numeric)
    if numeric:
        raw = graph.stack(
            [graph.add("Cast", cells[c.name], to=TensorProto.DOUBLE) for c in numeric]
        )
        is_missing = graph.add("IsNaN", raw)
        for code in (mark for mark in task.missing or () if is_number(mark) and "," not in mark):
            codes = np.array([kinds[column.name].type(code) for column in numeric], np.float64)
            is_missing = graph.add("Or", is_missing, graph.add("Equal", raw, codes))
        means = np.array([column.mean for column in numeric])
        filled = graph.add("Where", is_missing, means, raw)
        if any(column.bounds for column in numeric):
            low, high = features.bounds_of(numeric)
            filled = graph.add("Min", graph.add("Max", filled, low), high)
        shift, scale = features.scaling(numeric, task.standardize)
        parts += [graph.add("Div", graph.add("Sub", filled, shift), scale), is_missing]
    marks = (Marks() if task.missing is None else Marks.given(task.missing)).numbers
    position = {column.name: place for place, column in enumerate(numeric)}
    for column in columns:
        if column.categories is None:
            places += [position[column.name], len(numeric) + position[column.name]][: column.width]
            continue
        parts += _one_hot(graph, cells[column.name], column, marks)
        places += range(end, end + column.width)
        end += len(column.categories) + 1
    joined = graph.add(
        "Concat", *(graph.add("Cast", p, to=TensorProto.FLOAT) for p in parts), axis=1
    )
    is_used = np.ones(len(places), np.float32)
    for column, after in zip(columns, np.cumsum([c.width for c in columns]), strict=True):
        if column.has_indicator:
            is_used[after - 1] = column.may_be_missing
    return graph.add(
        "Mul", graph.add("Gather", joined, np.array(places, np.int64), axis=1), is_used
    )


def _kind_of(column: Column) -> np.dtype:
    if column.categories is not None:
        return np.dtype(object)
    return np.dtype(np.float64 if 0 < FLOAT32_REACH * column.sd < abs(column.mean) else np.float32)


def _one_hot(graph: Graph, cells: str, column: Column, marks: Sequence[str]) -> list[str]:
    """Return a column's categories, and whether it has none of them."""
    if not column.categories:
        return [graph.stack([graph.add("RegexFullMatch", cells, pattern="(?s).*")])]
    matches = [graph.add("RegexFullMatch", cells, pattern=p) for p in _patterns(column.categories)]
    if column.has_untrained_other:
        matches[-1] = graph.add("And", matches[-1], np.array(False))
    elif column.is_folded:
        blank = f"(?i){_SPACE}*({'|'.join(map(_text, marks))}){_SPACE}*"
        is_listed = graph.add("RegexFullMatch", cells, pattern=blank)
        for match in matches[:-1]:
            is_listed = graph.add("Or", is_listed, match)
        matches[-1] = graph.add("Not", is_listed)
    found = graph.add("Cast", graph.stack(matches), to=TensorProto.FLOAT)
    is_known = graph.add("ReduceMax", found, np.array([1], np.int64))
    is_unknown = graph.add("Sub", np.float32(1), is_known)
    mix = graph.add("Mul", is_unknown, np.array(column.mix, np.float32))
    return [graph.add("Add", found, mix), is_unknown]


def _patterns(categories: Sequence[str]) -> list[str]:
    """Return, in RE2's syntax, the cells that a reader takes for each category."""
    spellings, patterns = Spellings(categories), []
    for name in categories:
        meaning = spellings.meaning(name)
        if meaning not in spellings.by_meaning:  # another category means the same
            pattern = _text(name, is_exact=True) + "([.,]0{1,2})?" * name.lstrip("-").isdecimal()
        elif is_number(meaning):
            sign, whole, fraction = re.findall(r"(-?)(\d+)\.?(\d*)", meaning)[0]
            pattern = rf"\+?{sign}0*{whole}" + (f"[.,]{fraction}0*" if fraction else "([.,]0+)?")
            if spellings.is_binary:
                pattern = "|".join([pattern, *(TRUE if meaning == "1" else FALSE)])
        else:
            pattern = "|".join(dict.fromkeys([_text(name), _text(key(name))]))
        patterns.append(f"(?i){_SPACE}*({pattern}){_SPACE}*")
    return patterns


def _text(name: str, is_exact: bool = False) -> str:
    forms = dict.fromkeys([name, unicodedata.normalize("NFD", name)])
    if is_exact:
        return f"({'|'.join(map(re.escape, forms))})"
    return "|".join(f"{_SPACE}+".join(map(re.escape, form.split())) for form in forms)


def _pictures(graph: Graph, task: schema.Pictures, shape: list[int]) -> str:
    """As Pillow converts and resizes: the width first, and to whole numbers after each step."""
    channels, size, _ = shape
    given = graph.input("image", TensorProto.UINT8, ["height", "width", "channels"])
    planes = graph.add(
        "Transpose", graph.add("Cast", given, to=TensorProto.FLOAT), perm=[0, 3, 1, 2]
    )
    planes = graph.add("Expand", planes, np.array([1, 3, 1, 1], np.int64))
    if channels == 1:
        shares = graph.add("Mul", planes, _GREY.reshape(3, 1, 1))
        planes = _rounded(graph, graph.add("ReduceSum", shares, np.array([1], np.int64)))
    height = graph.add("Shape", planes, start=2, end=3)
    for sizes in (
        graph.add("Concat", height, np.array([size], np.int64), axis=0),
        np.array([size, size], np.int64),
    ):
        bicubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
        planes = _rounded(graph, graph.add("Resize", planes, "", "", sizes, axes=[2, 3], **bicubic))
    if images.is_transposed(task):
        planes = graph.add("Transpose", planes, perm=[0, 1, 3, 2])
    return planes


def _rounded(graph: Graph, planes: str) -> str:
    whole = graph.add("Floor", graph.add("Add", planes, np.float32(0.5)))
    return graph.add("Clip", whole, np.float32(0), np.float32(255))
