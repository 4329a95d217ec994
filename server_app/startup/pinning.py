"""Record which pretrained model a run starts from, so that every node and every resume has it."""

import logging
from pathlib import Path

from conf.pretrained import PLAIN_SERVER_STEPS
from conf.schema import Config, Transformer
from server_app.nodes.participants import Participants
from task.models import build_model
from task.models.pretrained.base import Pretrained
from task.objectives.lookup import objective_for

log = logging.getLogger("undrift")

STEEP_RATE = 0.05


def with_origin(config: Config, participants: Participants) -> Participants:
    settings, signature = config.model, participants.signature
    if not isinstance(settings, Transformer):
        return participants
    model = build_model(config.training, signature, objective_for(config.task, signature).outputs)
    assert isinstance(model, Pretrained)
    origin = model.origin
    if config.init:  # whose weights replace them all
        origin = origin.model_copy(update={"digest": ""})
    facts = [f"revision {origin.revision[:12]}"] if origin.revision else []
    facts += [f"{pooling} pooling"] if (pooling := getattr(model, "pooling", "")) else []
    facts.append(f"{config.local.optimizer} at local.lr={config.local.lr:g}")
    log.info("%s: %s", settings.pretrained, ", ".join(facts))
    _warn(config, settings, getattr(model, "positions", None))
    return participants.model_copy(
        update={"signature": signature.model_copy(update={"origin": origin})}
    )


def _warn(config: Config, settings: Transformer, positions: int | None) -> None:
    if positions and (most := getattr(config.task, "max_tokens", 0)) > positions:
        log.warning(
            "task.max_tokens=%d is more than the %d positions of %s, so texts are cut to those",
            *(most, positions, Path(settings.pretrained).name),
        )
    is_rescaled = config.server_opt.name not in PLAIN_SERVER_STEPS
    is_frail = settings.train == "all" or (
        settings.train == "lora" and config.local.optimizer != "sgd"
    )
    if is_frail and config.local.lr >= STEEP_RATE and not is_rescaled:
        log.warning(
            "local.lr=%g will probably wreck a pretrained model; try 5e-5 with AdamW, or 0.003 "
            "with SGD",
            config.local.lr,
        )
