"""The commands that a report suggests next."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from conf.defaults import defaults_of
from conf.groups import GROUPS
from conf.overrides import Overrides, as_arguments
from conf.schema import Config, Is, Tokenised, Transformer
from conf.settings import has
from conf.validation import flatten

DEFAULT_GROUPS = {
    "aggregator": "mean",
    "server_opt": "sgd",
    "codec": "none",
    "attack": "none",
    "refit": "none",
    "partition": "dirichlet",
}
NEXT = "runs/next"


def is_below(key: str, prefixes: Sequence[str]) -> bool:
    return any(f"{key.lstrip('+')}.".startswith(f"{prefix}.") for prefix in prefixes)


def command(*words: object, overrides: Overrides | None = None) -> str:
    return shlex.join(["undrift", *map(str, words), *as_arguments(overrides or {})])


def overrides_of(config: Config) -> Overrides:
    """Return the settings that one would type for a run like this."""
    settings, defaults = flatten(config.model_dump()), defaults_of(config)
    typed = {
        g: name for g in GROUPS if (name := settings.get(f"{g}.name")) != DEFAULT_GROUPS.get(g)
    }
    for key, value in settings.items():
        if has(key, Is.PER_RUN) or key.endswith(".name") or value == defaults.get(key):
            continue
        is_known = key in defaults or key in ("task.sites", "model.head") or key.endswith("_")
        typed[("" if is_known else "+") + key.replace("_sites_", "sites")] = value
    if config.local.steps:  # which clears it
        typed.pop("local.epochs", None)
    if not config.early_stopping.patience:  # format 1 stored a metric regardless
        typed.pop("early_stopping.metric", None)
    return typed


def commands_for(
    run: Path, config: Config, overrides: Overrides, sites: Sequence[str], is_personal: bool
) -> dict[str, str]:
    """Return how to use, export and deploy a choice's winner."""
    whose = ["--site", sites[0]] if sites else ["--client", "NUMBER"]
    whose = whose if is_personal else []
    deployed = {key: value for key, value in overrides.items() if not has(key, Is.SIMULATED)}
    is_pretrained = isinstance(config.model, Transformer)
    out, kind = ("model", "huggingface") if is_pretrained else ("model.onnx", "onnx")
    commands = {
        "predict": command("predict", run, "FILE", *whose),
        "export": command("export", run, out, "--format", kind, *whose),
        "deploy_init": command(
            "deploy", "init", "federation", "--sites", ",".join(map(_as_cell, sites)) or "A,B,C"
        ),
        "deploy_run": command("deploy", "run", "federation", overrides=deployed),
    }
    if isinstance(config.task, Tokenised) and not is_pretrained:  # ONNX has no tokenizer
        del commands["export"]
    return commands


def to_settle(configs: Sequence[Config], seeds: int) -> str:
    """Return a command that goes further in comparing these methods."""
    methods = [*map(overrides_of, configs)]
    shared = {k: v for k, v in methods[0].items() if all(m.get(k) == v for m in methods)}
    names = list(dict.fromkeys(str(method["strategy"]) for method in methods))
    differing = {key for method in methods for key in method} - shared.keys()
    is_by_name = all(is_below(key, ["strategy", "local.lr"]) for key in differing)
    is_own = any("strategy._target_" in method for method in methods)
    can_choose = configs[0].clients != 1 and configs[0].task.validation > 0
    if len(names) == len(methods) and is_by_name and can_choose and not is_own:
        # It tunes the rate, and tests every fold.
        kept = {
            k: v for k, v in shared.items() if not is_below(k, ["fold", "local.lr", "strategy"])
        }
        if "local.optimizer" in shared:  # the rates that it would try are SGD's
            kept["local.lr"] = configs[0].local.lr
        listing = [f"strategy={','.join(names)}"] if len(names) > 1 else []
        return command("choose", *as_arguments(kept), *listing)
    repeats = f"seed=range({max(5, 2 * seeds)})"
    if len(differing) > 1:  # lists would cross them, into settings that may not go together
        runs = [
            command("run", "-m", *as_arguments(method), repeats, f"out={NEXT}/{number}")
            for number, method in enumerate(methods, start=1)
        ]
        return " && ".join([*runs, command("report", NEXT)])
    whole = [
        DEFAULT_GROUPS | flatten(c.model_dump()) | m for c, m in zip(configs, methods, strict=True)
    ]
    lists = [
        f"{key}={','.join(dict.fromkeys(_spelt(each[key]) for each in whole if key in each))}"
        for key in differing
    ]
    return command("run", "-m", *as_arguments(shared), *lists, repeats)


def _as_cell(name: str) -> str:
    """`--sites` is read as a line of CSV."""
    name = re.sub(r"[/\\]", "-", name)  # it names a folder too
    return '"' + name.replace('"', '""') + '"' if {*name} & {*',"'} else name


def _spelt(value: object) -> str:
    return as_arguments({"": value})[0].removeprefix("=")
