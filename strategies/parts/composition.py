"""Which parts go together. docs/parts.md has the table, and a test keeps it true."""

import logging
import math
from collections.abc import Iterator

from conf import schema
from conf.errors import BadInputError
from conf.schema import Config
from strategies.base.client import Client
from strategies.base.plan import Plan
from strategies.base.replies import Role
from strategies.base.strategy import Strategy

log = logging.getLogger("undrift")

FEWEST_MASKED = 3

Clash = tuple[str, str, str]
"""Two settings, and why they do not go together."""


def refuse_unsound(config: Config, strategy: type[Strategy]) -> None:
    """Raise for the first clash that the settings alone show."""
    for first, second, reason in (*_strategy_clashes(config, strategy), *_part_clashes(config)):
        raise BadInputError(f"{first} cannot go with {second}: {reason}")


def refuse_unfit(plan: Plan, has_sites: bool, has_own_data: bool) -> None:
    """Raise for the first setting that these clients or this model cannot serve."""
    config, parts = plan.config, _parts(plan.config)
    lost = config.faults.dropout + config.faults.stragglers * (not config.faults.keep_stragglers)
    replies = max(1, plan.cohort_size - math.ceil(round(lost * plan.cohort_size, 6)))
    fewest = {"aggregator": plan.aggregator.fewest, "privacy.secure_aggregation": FEWEST_MASKED}
    for part, count in fewest.items():
        if part in parts and replies < count:
            raise BadInputError(
                f"{parts[part]} needs {count} replies in a round, but there may be only {replies}"
            )
    if plan.privacy and len(plan.initial.sections()) > 1:
        raise BadInputError(
            "privacy.noise does not cover the model's buffers, such as BatchNorm's statistics; "
            "use model.norm=group"
        )
    if plan.privacy and config.rounds and not plan.privacy.allows(1):
        raise BadInputError(
            f"one round costs epsilon {plan.privacy.epsilon(1):.3g}, which is over "
            f"privacy.max_epsilon={config.privacy.max_epsilon:g}; raise privacy.noise"
        )
    if "attack" in parts and has_sites:
        raise BadInputError(f"{parts['attack']} is for simulation, and these are real sites")
    is_scaled = isinstance(config.task, schema.Table) or not config.has_classes
    figures = {
        "task.standardize": is_scaled and getattr(config.task, "standardize", False),
        "local.class_weights": config.local.class_weights != "none",
        "early_stopping.patience": config.early_stopping.patience,
    }
    for key in filter(figures.get, figures):
        if has_own_data and config.privacy.is_on:
            raise BadInputError(
                f"{key} needs figures from the sites' data, which privacy does not cover and so "
                "withholds; turn it off"
            )
        if plan.privacy:
            log.warning("%s puts exact figures of the data in the model, outside epsilon", key)


def _parts(config: Config) -> dict[str, str]:
    """Return, as a user would write them, the parts that are not at their default."""
    privacy, parts = config.privacy, {}
    if config.is_robust:
        parts["aggregator"] = f"aggregator={config.aggregator.get('name')}"
    if config.server_opt != schema.PLAIN_STEP:
        is_sgd = config.server_opt.name == "sgd"
        parts["server_opt"] = "server_opt.lr" if is_sgd else f"server_opt={config.server_opt.name}"
    for group in ("codec", "attack"):
        if (name := getattr(config, group).name) != "none":
            parts[group] = f"{group}={name}"
    for key in ("noise", "secure_aggregation"):
        if getattr(privacy, key):
            parts[f"privacy.{key}"] = f"privacy.{key}"
    return parts


def _strategy_clashes(config: Config, strategy: type[Strategy]) -> Iterator[Clash]:
    name, parts = f"strategy={config.strategy.get('name')}", _parts(config)
    reasons, has_variates = {}, Role.VARIATE in strategy.sends.values()
    if has_variates and strategy.client.settle is Client.settle:
        reasons["codec"] = "its client does not `settle` its variate by what the server decodes"
    if has_variates and config.is_robust and isinstance(config.codec, schema.Sparsify):
        reasons["codec"] = "a robust rule needs whole variates; use codec=quantize"
    if not strategy.sends and isinstance(config.attack, schema.UpdateAttack):
        reasons["attack"] = "nothing is sent that could be forged"
    if strategy.cohort is not Strategy.cohort:
        reasons["privacy.noise"] = "it draws its own cohorts, which the accountant cannot follow"
    if strategy.sends != {"update": Role.UPDATE}:
        reasons["privacy.noise"] = (
            "the noise would pile up in the server's variate"
            if has_variates
            else "its clients send more than an update, which the noise does not cover"
        )
    if not strategy.is_linear:
        pooling = ("aggregator", "privacy.noise", "privacy.secure_aggregation")
        reasons |= dict.fromkeys(pooling, "it does not work from a mean of the replies (is_linear)")
        if strategy.client.is_personal:
            reasons["server_opt"] = "its server takes no step along a mean update"
    for part, reason in {**reasons, **strategy.refuses}.items():
        if part in parts:
            yield name, parts[part], reason
    if strategy.client.is_personal and config.personal.finetune:
        yield name, "personal.finetune", "it personalises by a rule of its own"
    if strategy.needs_everyone:
        faults = config.faults
        absences = {
            "fraction": config.fraction < 1,
            "faults.dropout": faults.dropout,
            "faults.stragglers": faults.stragglers,
        }
        for key in filter(absences.get, absences):
            yield name, key, "every client must do the whole of every round"
    metric = config.early_stopping.metric
    if config.early_stopping.patience and not (strategy.has_global_model or "personal" in metric):
        yield name, f"early_stopping.metric={metric}", "it has no global model to score"


def _part_clashes(config: Config) -> Iterator[Clash]:
    parts, masked, noised = _parts(config), "privacy.secure_aggregation", "privacy.noise"
    reasons = {
        ("aggregator", masked): "the rule must see each update, which masking hides",
        ("aggregator", noised): "the noise is sized for a plain sum",
        ("codec", masked): "masked values cannot be compressed",
    }
    if isinstance(config.attack, schema.UpdateAttack):
        reasons["attack", masked] = "forgeries are simulated on replies, which masking hides"
    for (first, second), reason in reasons.items():
        if first in parts and second in parts:
            yield parts[first], parts[second], reason
    if noised in parts and config.fraction < 1:
        if masked in parts:
            yield f"{noised} and {masked}", "fraction", "a random cohort may be too small to mask"
        for key in ("dropout", "stragglers"):
            if getattr(config.faults, key):
                yield noised, f"faults.{key}", "sampled clients would no longer be independent"
