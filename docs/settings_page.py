"""The tables of reference/settings.md, from the schema's docstrings and the YAML's defaults.

The docstrings are read from the source here, since pydantic would read them at every start-up.
"""

import ast
import functools
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo

from conf import schema, settings
from conf.defaults import shipped_block
from conf.groups import CONF, GROUPS, OPEN_GROUPS, shipped
from conf.validation import flatten
from task.targets import find_target

PRESETS = """\
Choosing a group drops the preset's settings for that group. So `experiment=ag_news` has
`partition.alpha=0.1`, and `experiment=ag_news partition=dirichlet` has the default, 0.5."""

_KINDS = {int: "whole number", float: "number", str: "text", bool: "`true`, `false`"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_VAST = 10**9

Block = type[schema.Settings]


@dataclass(frozen=True)
class Setting:
    key: str
    values: str
    meaning: str


def tables() -> str:
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())
    blocks = {
        name: field.annotation
        for name, field in schema.Config.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, schema.Settings)
    }
    sections = [*blocks, *GROUPS, "experiment"]
    parts = ["Upper limits of a billion or more are not shown.", "## The run"]
    parts.append(_block_table(schema.Config, "", defaults, skip=sections))
    for name, block in blocks.items():
        parts += [*_heading(name), _block_table(block, f"{name}.", defaults[name])]
    for group in GROUPS:
        parts += [*_heading(group), _choices(group, _chosen(defaults)[group]), _group_table(group)]
    parts += [*_heading("experiment"), PRESETS, _presets()]
    return "\n\n".join(parts) + "\n"


def _heading(name: str) -> list[str]:
    return [f"## {name}", _meaning(schema.Config, name)]


def _block_table(
    block: Block, prefix: str, defaults: Mapping[str, Any], skip: Sequence[str] = ()
) -> str:
    rows = (
        [f"`{setting.key}`", default, setting.values, setting.meaning]
        for setting, default in _settings(block, prefix, defaults, skip)
    )
    return _table(["Key", "Default", "Values", "Meaning"], rows)


def _group_table(group: str) -> str:
    """One row for each setting, however many of the group's options have it."""
    found: dict[Setting, dict[str, str]] = {}
    for choice in shipped(group):
        defaults = shipped_block(group, choice)
        for setting, default in _settings(_block_of(group, choice), f"{group}.", defaults):
            found.setdefault(setting, {})[choice] = default
    rows = [
        [
            f"`{setting.key}`",
            "all" if len(defaults) == len(shipped(group)) else _listed(defaults),
            _by_choice(defaults),
            setting.values,
            setting.meaning,
        ]
        for setting, defaults in found.items()
    ]
    if group not in OPEN_GROUPS:  # those read best by option, and the rest by key
        rows.sort(key=lambda row: row[0].strip("`"))
    return _table(["Key", "For", "Default", "Values", "Meaning"], rows)


def _by_choice(defaults: Mapping[str, str]) -> str:
    """The commonest default, and then the exceptions."""
    owners: dict[str, list[str]] = {}
    for choice, default in defaults.items():
        owners.setdefault(default, []).append(choice)
    usual, *others = sorted(owners, key=lambda default: -len(owners[default]))
    return "; ".join([usual, *(f"{other} for {_listed(owners[other])}" for other in others)])


def _choices(group: str, default: str) -> str:
    if group != "task":
        usual = "" if group == "model" else f" The default is `{default}`."
        return f"Options: {_listed(shipped(group))}.{usual}"
    rows = []
    for choice in shipped(group):
        read = yaml.safe_load((CONF / group / f"{choice}.yaml").read_bytes())
        others = {key: value for key, value in read.items() if key not in ("defaults", group)}
        also = _chosen(read) | flatten(others)
        rows.append([f"`{choice}`", _listed(f"{key}={value}" for key, value in also.items())])
    return f"The default is `{default}`.\n\n" + _table(["Option", "Also sets"], rows)


def _chosen(read: Mapping[str, Any]) -> dict[str, str]:
    """The options in a file's list of Hydra defaults, by group."""
    entries = (entry.items() for entry in read["defaults"] if isinstance(entry, dict))
    return {key.removeprefix("override /"): value for key, value in itertools.chain(*entries)}


def _presets() -> str:
    """A preset describes itself in the comment below its `# @package` line."""
    rows = []
    for name in shipped("experiment"):
        lines = (CONF / "experiment" / f"{name}.yaml").read_text(encoding="utf-8").splitlines()
        comment = itertools.takewhile(lambda line: line.startswith("#"), lines[1:])
        link = f"[`{name}`](../../conf/experiment/{name}.yaml)"
        rows.append([link, " ".join(line.removeprefix("# ") for line in comment)])
    return _table(["Preset", "Is"], rows)


def _block_of(group: str, choice: str) -> Block:
    block: Block
    if group in OPEN_GROUPS:
        block = find_target(shipped_block(group, choice)["_target_"]).Settings
    else:
        [block] = (
            option
            for option in get_args(schema.Config.model_fields[group].annotation)
            if choice in get_args(option.model_fields["name"].annotation)
        )
    return block


def _settings(
    block: Block, prefix: str, defaults: Mapping[str, Any], skip: Sequence[str] = ()
) -> Iterator[tuple[Setting, str]]:
    fields = {field.alias or name: (name, field) for name, field in block.model_fields.items()}
    if block is schema.CustomModel:  # it takes any key, and `head` is the one that we read too
        yield from _settings(schema.Linear, prefix, {})
    if "_sites_" in fields:  # as it is typed, not as it is stored
        fields["sites"] = fields.pop("_sites_")
    for key, (name, field) in fields.items():
        if key == "name" or key in skip:
            continue
        default = defaults.get(key, field.default)
        values = _values(field.annotation, field.metadata)
        is_required = default is None and "`null`" not in values
        meaning = _meaning(block, name)
        if settings.has(prefix + key, schema.Is.RESUMABLE):
            meaning += " A resume may change it."
        setting = Setting(prefix + key, values, meaning)
        yield setting, "required" if is_required else _spelt(default)


def _meaning(block: Block, name: str) -> str:
    owner = next(base for base in block.__mro__ if name in inspect.get_annotations(base))
    if name not in _docstrings(owner):
        raise ValueError(f"{owner.__module__}.{owner.__qualname__}.{name} needs a docstring")
    return _docstrings(owner)[name]


@functools.cache
def _docstrings(owner: type) -> dict[str, str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def _values(kind: Any, limits: Sequence[Any] = ()) -> str:
    """Put a type and its limits into words."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        nested = (item.metadata for item in arguments if isinstance(item, FieldInfo))
        return _values(arguments[0], [*limits, *itertools.chain(*nested)])
    if origin in (Union, UnionType):
        return ", or ".join(_values(option, limits) for option in arguments)
    if origin is Literal:
        return _listed(arguments)
    if origin is list:
        return f"list of {_values(arguments[0]).replace('number', 'numbers')}"
    if kind is NoneType:
        return "`null`"
    bounds = [
        f"{sign} {getattr(limit, name):,.10g}"
        for name, sign in _BOUNDS.items()
        for limit in limits
        if getattr(limit, name, _VAST) < _VAST
    ]
    return f"{_KINDS[kind]} {' and '.join(bounds)}".strip()


def _spelt(value: Any) -> str:
    """A default that refers to another key, as OmegaConf writes it, is put into words."""
    if isinstance(value, str) and value.startswith("${"):
        key, _, fallback = value[2:-1].removeprefix("oc.select:").partition(",")
        return f"the value of `{key}`" + (f", or else `{fallback}`" if fallback else "")
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])
