"""The defaults of `model=transformer` that depend on the task and on the other settings."""

import pkgutil
from typing import Any

from conf.defaults import shipped_block, shipped_root
from conf.overrides import Overrides

IMAGE_MODEL, IMAGE_SIZE = "facebook/dinov2-small", 224
LANGUAGE_MODEL = {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "train": "lora"}
RATES = {"all": 5e-5, "lora": 5e-4, "head": 1e-3}
"""AdamW's, by `model.train`."""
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
    """Return AdamW at a small rate, unless the user, a preset or the strategy has a say."""
    local, usual = base["local"], shipped_root()["local"]
    keys = [key.lstrip("+") for key in given]
    if (
        base["model"]["name"] != "transformer"
        or any(f"local.{key}" in keys or local[key] != usual[key] for key in _OPTIMISER)
        or any(key.startswith("server_opt") for key in keys)
        or base["server_opt"] != shipped_block("server_opt", "sgd")
        or _needs_sgd(given.get("strategy._target_", base["strategy"].get("_target_")))
    ):
        return {}
    rate = RATES.get(str(given.get("model.train", base["model"]["train"])))
    return {"local.optimizer": "adamw", "local.lr": rate} if rate else {}


def _usual_model() -> str:
    return shipped_block("model", "transformer")["pretrained"]


def _needs_sgd(target: object) -> bool:
    try:
        return bool(pkgutil.resolve_name(str(target)).needs_sgd)
    except (ImportError, AttributeError, ValueError):  # which the run reports when it starts
        return True
