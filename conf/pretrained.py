"""The defaults of `model=transformer` that depend on the task and on the other settings."""

import pkgutil
from typing import Any

from conf.defaults import shipped_block, shipped_root
from conf.overrides import Overrides

IMAGE_MODEL, IMAGE_SIZE = "facebook/dinov2-small", 224
LANGUAGE_MODEL = {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "train": "lora"}
RATES = {"all": 5e-5, "lora": 5e-4, "head": 1e-3}
"""AdamW's, by `model.train`."""
SGD_RATE = 0.003
"""For `model.train=all`. Adapters and a head bear the usual rate."""
PLAIN_SERVER_STEPS = ("sgd", "momentum")
_OPTIMISER = ("optimizer", "lr", "momentum", "weight_decay")


def fit_to_task(base: dict[str, Any]) -> None:
    """Give a freshly composed config a model that reads its task's examples."""
    model, task = base["model"], base["task"]
    if model["name"] != "transformer" or model["pretrained"] != _usual_model():
        return
    if "augment" in task:
        model["pretrained"] = IMAGE_MODEL
    if task["name"] == "generate":
        model |= LANGUAGE_MODEL
    if "size" in task:
        task["size"] = IMAGE_SIZE


def own_optimiser(base: dict[str, Any], given: Overrides) -> Overrides:
    """Return AdamW, and a rate that suits the optimiser, unless something else has a say."""
    local, usual = base["local"], shipped_root()["local"]
    keys = [key.lstrip("+") for key in given]
    chosen = {key for key in _OPTIMISER if f"local.{key}" in keys or local[key] != usual[key]}
    if base["model"]["name"] != "transformer" or "lr" in chosen:
        return {}
    train = str(given.get("model.train", base["model"]["train"]))
    optimizer = given.get("local.optimizer", local["optimizer"])
    if not (
        chosen
        or any(key.startswith("server_opt") for key in keys)
        or base["server_opt"] != shipped_block("server_opt", "sgd")
        or _needs_sgd(given.get("strategy._target_", base["strategy"].get("_target_")))
    ):
        optimizer = "adamw"
    if optimizer == "adamw" and train in RATES:
        return {"local.optimizer": optimizer, "local.lr": RATES[train]}
    is_rescaled = base["server_opt"]["name"] not in PLAIN_SERVER_STEPS
    return {"local.lr": SGD_RATE} if train == "all" and not is_rescaled else {}


def _usual_model() -> str:
    return shipped_block("model", "transformer")["pretrained"]


def _needs_sgd(target: object) -> bool:
    try:
        return bool(pkgutil.resolve_name(str(target)).needs_sgd)
    except (ImportError, AttributeError, ValueError):  # which the run reports when it starts
        return True
