"""Settle a run's precision by its clients' devices, which need not be like the server's."""

import logging
from collections.abc import Collection

from conf.schema import Config, Transformer
from conf.validation import listed
from strategies.transport.protocol import Introduction
from task.devices import emulated_precisions, pick_device

log = logging.getLogger("undrift")


def with_precision(config: Config, nodes: Collection[Introduction]) -> Config:
    """All clients get the same one, as the slowest sets a round's pace."""
    if config.precision == "auto" and not config.auto_precision:
        is_faster = isinstance(config.model, Transformer) and not any(
            "bf16" in node.emulates for node in nodes
        )
        config = config.model_copy(update={"auto_precision": "bf16" if is_faster else "fp32"})
        log.info("precision=auto is %s on these devices", config.auto_precision)
    if slow := [node for node in nodes if config.training.precision in node.emulates]:
        sites = listed([node.who for node in slow if node.is_site])
        _warn(config, f"the device of {sites}" if sites else "this device")
    return config


def with_stored_precision(config: Config, stored: Config, has_sites: bool) -> Config:
    """A multirun resumes with its own settings, which do not say what `auto` became."""
    config = config.model_copy(update={"auto_precision": stored.auto_precision})
    precision = config.training.precision
    if precision != "fp32" and not has_sites:
        device = pick_device("cpu" if config.device == "cpu" else "auto")
        if precision in emulated_precisions(device):
            _warn(config, "this device")
    return config


def _warn(config: Config, device: str) -> None:
    log.warning(
        "%s is only emulated on %s, and may be several times slower than fp32. A new run with "
        "precision=auto takes the faster",
        *(config.training.precision, device),
    )
