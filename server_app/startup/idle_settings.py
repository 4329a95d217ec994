"""Warn of settings that were changed from their defaults, and that this run does not use."""

import logging
import os

from conf import schema
from conf.defaults import defaults_of
from conf.validation import flatten
from strategies.base.strategy import Strategy
from strategies.runtime.coordinator import Coordinator
from task.objectives.class_weights import weighs

log = logging.getLogger("undrift")


def warn_of_idle_settings(config: schema.Config, strategy: Strategy, has_sites: bool) -> None:
    reasons = dict(_of_the_run(config, strategy, has_sites))
    for block in (strategy.settings, strategy.plan.aggregator.settings):
        reasons |= block.without_effect()
    given, defaults = flatten(config.model_dump()), defaults_of(config)
    for key, reason in reasons.items():
        if key in given and key in defaults and given[key] != defaults[key]:
            log.warning("%s has no effect %s", key, reason)


def _of_the_run(config: schema.Config, strategy: Strategy, has_sites: bool) -> dict[str, str]:
    task, faults, privacy, personal = config.task, config.faults, config.privacy, config.personal
    has_own_models = Coordinator.of(strategy).evaluation.has_own_models
    is_on_hub = task.path is not None and schema.is_hub_id(task.path)
    is_table, has_targets = isinstance(task, schema.Table), bool(strategy.plan.objective.targets)
    is_adapted = personal.finetune or personal.new_clients
    is_adapted = is_adapted or (has_own_models and config.site_effect != "intercept")
    idle = {
        "without early_stopping.patience": (
            "early_stopping.metric",
            not config.early_stopping.patience,
        ),
        "with local.schedule=constant": (
            "local.schedule_floor local.schedule_rounds",
            config.local.schedule == "constant",
        ),
        "unless clients adapt; see personal.finetune": (
            "personal.epochs personal.lr personal.every",
            not is_adapted,
        ),
        "where clients do not train": (
            "local.epochs local.steps local.batch_size local.accumulate local.lr local.optimizer "
            "local.batch_share local.momentum local.clip local.schedule privacy.secure_range "
            "precision",
            not (strategy.trains_clients or is_adapted),
        ),
        "without faults.stragglers": (
            "faults.straggler_work faults.keep_stragglers",
            not faults.stragglers,
        ),
        f"with engine={config.engine}, which always waits": (
            "faults.timeout",
            config.engine != "flower" and not has_sites,
        ),
        "with privacy.unit=record, whose clients train one at a time": (
            "engine",
            config.engine == "batched" and privacy.hides_records,
        ),
        "without clock.spread": (
            "clock.speed clock.bandwidth",
            config.clock.spread is None and not strategy.buffer_size(),
        ),
        "on real sites, which take real time": (
            "clock.spread clock.speed clock.bandwidth",
            has_sites,
        ),
        "without precision=auto": ("auto_precision", config.precision != "auto"),
        "in a simulation": ("faults.rejoin_timeout", not has_sites),
        "without privacy.noise or privacy.epsilon": ("privacy.delta", not privacy.is_noised),
        "without privacy.epsilon": (
            "privacy.planned_rounds",
            not (privacy.epsilon or privacy.hides_records),
        ),
        "unless real sites send scores under privacy.unit=record": (
            "privacy.score_share",
            not (privacy.hides_records and strategy.plan.has_real_sites),
        ),
        "with privacy.unit=record, where privacy.clip cuts each row's gradient": (
            "local.clip",
            privacy.hides_records,
        ),
        "without privacy.secure_aggregation": (
            "privacy.secure_range",
            not privacy.secure_aggregation,
        ),
        "where no site has a file of its own": ("policy.min_rows", strategy.plan.score is not None),
        "without client-level privacy": ("privacy.min_signal", not privacy.hides_clients),
        "with client-level privacy": ("privacy.secure_range", privacy.hides_clients),
        "with differential privacy, which withholds the loss": ("max_loss", privacy.is_noised),
        "under an attack, where a wrecked model is the result": (
            "max_loss",
            config.attack.name != "none",
        ),
        "with an Objective whose loss does not call that of Classes": (
            "local.class_weights",
            config.local.class_weights != "none" and not weighs(strategy.plan.objective),
        ),
        "with attack.fraction=0": ("attack.scale", not getattr(config.attack, "fraction", 0)),
        "with wandb.mode=disabled": ("wandb.project wandb.entity", config.wandb.mode == "disabled"),
        "without model.train=lora": (
            "model.lora_rank",
            getattr(config.model, "train", "") != "lora",
        ),
        "with model.train=head": (
            "model.dropout model.gradient_checkpointing",
            getattr(config.model, "train", "") == "head",
        ),
        "on a model in a folder": (
            "model.revision",
            os.path.isabs(str(getattr(config.model, "pretrained", ""))),
        ),
        "with a pretrained model, which has its own normalisation": (
            "task.center",
            isinstance(config.model, schema.Transformer),
        ),
        "on images": ("model.pooling", isinstance(task, schema.Pictures)),
        "on text": ("model.image_size", isinstance(task, schema.Tokenised)),
        "unless task.path is on the Hugging Face hub": ("task.subset", not is_on_hub),
        "with task.schema, which lists the categories": ("task.categories", schema.schema_of(task)),
        "where no numbers are read": (
            "task.standardize task.decimal",
            not (is_table or has_targets),
        ),
    }
    return {key: why for why, (names, is_idle) in idle.items() if is_idle for key in names.split()}
