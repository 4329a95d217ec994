"""Which parts go together. docs/reference/parts.md has the table, and a test keeps it true."""

import logging
import math
from collections.abc import Iterator

from conf import schema
from conf.errors import BadInputError
from conf.schema import Config
from conf.validation import counted
from strategies.base.client import Client
from strategies.base.replies import Role
from strategies.base.strategy import Strategy
from strategies.parts.robust import TrimmedMean
from strategies.privacy import refusals
from strategies.privacy.client_level import Mechanism
from strategies.privacy.masking import FEWEST_MASKED
from strategies.runtime.coordinator import Coordinator
from strategies.runtime.linearity import keeps_linear_promise
from strategies.runtime.overrides import asks
from strategies.runtime.record_level import uncovered_settings
from task.models.groups import Group
from task.targets import is_ours

log = logging.getLogger("undrift")

_POOLING = ("aggregator", "privacy.noise", "privacy.secure_aggregation")

Clash = tuple[str, str, str]
"""Two settings, and why they do not go together."""


def refuse_unsound(config: Config, strategy: type[Strategy]) -> None:
    """Raise for the first clash that the settings alone show."""
    if config.privacy.hides_records:
        for setting, reason in uncovered_settings(config, strategy):
            raise BadInputError(f"{setting} cannot go with {refusals.RECORDS}: {reason}")
        if advice := refusals.missing_schema(config.task):
            raise BadInputError(advice)
    for first, second, reason in (*_strategy_clashes(config, strategy), *_part_clashes(config)):
        raise BadInputError(f"{first} cannot go with {second}: {reason}")


def refuse_too_few_to_mask(clients: int) -> None:
    if clients < FEWEST_MASKED:
        raise BadInputError(
            f"privacy.secure_aggregation needs {FEWEST_MASKED} replies in a round, but there may "
            f"be only {clients}"
        )


def refuse_unfit(strategy: Strategy, has_sites: bool, has_own_data: bool) -> None:
    """Raise for the first setting that these clients or this model cannot serve."""
    plan, groups = strategy.plan, strategy.coordinator.groups
    config, parts = plan.config, _parts(plan.config)
    _check_groups(strategy)
    _check_linearity(strategy, parts)
    if (size := strategy.buffer_size()) and size < config.faults.min_replies:
        raise BadInputError(
            f"faults.min_replies={config.faults.min_replies}, but a round has {size} replies"
        )
    lost = config.faults.dropout + (
        0 if config.faults.keep_stragglers else config.faults.stragglers
    )
    replies = max(1, plan.cohort_size - math.ceil(round(lost * plan.cohort_size, 6)))
    fewest = {"aggregator": plan.aggregator.fewest, "privacy.secure_aggregation": FEWEST_MASKED}
    for part, count in fewest.items():
        if part in parts and replies < count:
            raise BadInputError(
                f"{parts[part]} needs {count} replies in a round, but there may be only {replies}"
            )
    rule, most = plan.aggregator, plan.cohort_size
    if type(rule) is TrimmedMean and rule.settings.trim and not rule.trimmed(most):
        log.warning(
            "aggregator.trim=%g trims nothing from %d replies, so it withstands no attacker; "
            "raise it, or use aggregator=median",
            *(rule.settings.trim, most),
        )
    if plan.privacy and groups.shared.size("buffers") + groups.shared.size("counters"):
        raise BadInputError(
            f"{parts['privacy.noise']} does not cover the model's buffers, such as BatchNorm's "
            "statistics; use model.norm=group, or local.own_buffers=true"
        )
    _check_privacy(strategy)
    if "attack" in parts and has_sites:
        raise BadInputError(f"{parts['attack']} is for simulation, and these are real sites")
    is_scaled = isinstance(config.task, schema.Table) or bool(plan.objective.targets)
    needing = {
        "task.standardize": is_scaled
        and getattr(config.task, "standardize", False)
        and not schema.schema_of(config.task),
        "local.class_weights": config.local.class_weights != "none",
        "early_stopping.patience": config.early_stopping.patience,
    }
    advice = {
        "task.standardize": "give public ranges in task.schema, which `undrift schema` drafts"
        if isinstance(config.task, schema.UsersData)
        else "scale the numbers in the files by public values, and then turn it off"
    }
    for key in filter(needing.get, needing):
        if not config.egress.sums and (has_own_data or not config.resume):
            raise BadInputError(
                f"{key} needs statistics from the sites' data, which privacy does not cover and so "
                f"withholds; {advice.get(key, 'turn it off')}"
            )
        if plan.privacy:
            log.warning("This run's model holds exact statistics, outside epsilon, through %s", key)


def _check_privacy(strategy: Strategy) -> None:
    plan, accounts = strategy.plan, Coordinator.of(strategy).accounts
    if accounts:
        for reason in refusals.uncovered_layers(plan.trainer):
            raise BadInputError(f"this model cannot go with {refusals.RECORDS}: {reason}")
        refusals.warn_of_weak_cover(plan.config, max(plan.rows.values()))
    if plan.config.rounds and not plan.config.resume and Coordinator.of(strategy).overspending():
        remedy = "raise privacy.noise" if plan.config.privacy.noise else "raise it"
        raise BadInputError(
            f"one round costs epsilon {Coordinator.of(strategy).next_epsilon():.3g}, which is over "
            f"privacy.max_epsilon={plan.config.privacy.max_epsilon:g}; {remedy}"
        )
    if plan.privacy and plan.config.rounds and not plan.config.resume:
        _refuse_weak_signal(
            plan.privacy, plan.config.rounds, strategy.coordinator.groups.shared.size()
        )


def _refuse_weak_signal(mechanism: Mechanism, rounds: int, size: int) -> None:
    privacy, clients = mechanism.settings, len(mechanism.clients)
    signal = mechanism.signal(max(rounds, privacy.planned_rounds or 0), size)
    if signal < privacy.min_signal:
        raise BadInputError(
            "noise that hides a whole client would drown the updates: those of "
            f"{counted(clients, 'client')} together reach at most {signal:.2g} of it, under "
            f"privacy.min_signal={privacy.min_signal:g}. Set {refusals.RECORDS}, which hides each "
            f"row and suits a few sites. Hiding clients at this noise takes at least "
            f"{math.ceil(clients * privacy.min_signal / signal):,} of them"
        )


def _check_groups(strategy: Strategy) -> None:
    plan, groups = strategy.plan, strategy.coordinator.groups
    name, layout = f"strategy={plan.config.strategy.get('name')}", plan.trainer.layout
    if not groups.shared.size() + groups.kept.size():
        raise BadInputError(
            f"{name} freezes every layer of this model; use one with more, such as model=mlp"
        )
    if type(strategy).size is not Strategy.size and groups.shared.size() < len(
        plan.initial.trainable
    ):
        raise BadInputError(f"{name} lays out its own updates, so it cannot keep or freeze a group")
    if not groups.shared.size():
        log.warning(
            "%s shares no layer of this model, so each client trains alone; use one with more, "
            "such as model=mlp",
            name,
        )
    for group, fate in strategy.parameter_groups.items():
        if not Group.named(layout, group):
            log.warning("%s has the group '%s' %s, and this model has none", name, group, fate)
    if plan.config.local.own_buffers and not Group.named(layout, "buffers"):
        log.warning("local.own_buffers has no effect on a model with no buffers that change")


def _check_linearity(strategy: Strategy, parts: dict[str, str]) -> None:
    """The shipped strategies' promises are tested by the conformance suite instead."""
    if is_ours(type(strategy)):
        return
    for part in parts.keys() & _POOLING:
        if not keeps_linear_promise(strategy, is_pooled=part != "privacy.secure_aggregation"):
            raise BadInputError(
                f"{type(strategy).__name__} cannot go with {parts[part]}: it says is_linear, but "
                "its aggregate() gives another result for the mean of the replies"
            )


def _parts(config: Config) -> dict[str, str]:
    """Return, as a user would write them, the parts that are not at their default."""
    privacy, parts = config.privacy, {}
    if config.is_robust:
        parts["aggregator"] = f"aggregator={config.aggregator.get('name')}"
    if config.server_opt != schema.PLAIN_STEP:
        name, plain = config.server_opt.name, dict(schema.PLAIN_STEP)
        changed = next(key for key, value in config.server_opt if value != plain.get(key))
        parts["server_opt"] = f"server_opt.{changed}" if name == "sgd" else f"server_opt={name}"
    for group in ("codec", "attack", "refit"):
        if (name := getattr(config, group).name) != "none":
            parts[group] = f"{group}={name}"
    if privacy.hides_clients:
        parts["privacy.noise"] = "privacy.noise" if privacy.noise else "privacy.epsilon"
    if privacy.secure_aggregation:
        parts["privacy.secure_aggregation"] = "privacy.secure_aggregation"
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
        reasons |= dict.fromkeys(
            _POOLING, "it does not work from a mean of the replies (is_linear)"
        )
    if is_asynchronous := strategy.buffer_size is not Strategy.buffer_size:
        reasons |= dict.fromkeys(_POOLING, "its replies start from different weights")
    if not strategy.trains_clients:
        unused = ("aggregator", "server_opt", "codec", "attack", "privacy.noise")
        reasons = dict.fromkeys(unused, "its clients send no updates")
    if not strategy.has_global_model:
        reasons["refit"] = "it has no global model"
    if asks(strategy):
        reasons["privacy.noise"] = "the noise does not cover the answers to its queries"
    for part, reason in {**reasons, **strategy.refuses}.items():
        if part in parts:
            yield name, parts[part], reason
    if config.site_effect == "intercept" and not strategy.fits_site_intercepts:
        yield name, "site_effect=intercept", "that is for strategy=newton"
    if strategy.client.is_personal and config.personal.finetune:
        yield name, "personal.finetune", "it personalises by a rule of its own"
    if is_asynchronous:
        for key in ("dropout", "stragglers"):
            if getattr(config.faults, key):
                yield name, f"faults.{key}", "it has no cohort to draw from; use clock.spread"
        if strategy.cohort is not Strategy.cohort:
            yield "buffer_size()", "cohort()", "whichever client is idle starts next"
    if strategy.needs_everyone:
        faults = config.faults
        absences = {
            "fraction": config.fraction < 1,
            "faults.dropout": faults.dropout,
            "faults.stragglers": faults.stragglers,
        }
        for key in filter(absences.get, absences):
            yield name, key, "every client must do the whole of every round"
    metric = config.early_stopping.metric or "personal"
    if config.early_stopping.patience and not (strategy.has_global_model or "personal" in metric):
        yield name, f"early_stopping.metric={metric}", "it has no global model to score"


def _part_clashes(config: Config) -> Iterator[Clash]:
    parts, masked, noised = _parts(config), "privacy.secure_aggregation", "privacy.noise"
    reasons = {
        ("aggregator", masked): "the rule must see each update, which masking hides",
        ("aggregator", noised): "the noise is sized for a plain sum",
        ("codec", masked): "masked values cannot be compressed",
        ("refit", "aggregator"): "the head comes from plain sums, which one client could wreck",
        ("refit", "attack"): "attacks on its sums are not simulated",
        ("refit", noised): "the noise does not cover its sums",
    }
    if isinstance(config.attack, schema.UpdateAttack):
        reasons["attack", masked] = "forgeries are simulated on replies, which masking hides"
    for (first, second), reason in reasons.items():
        if first in parts and second in parts:
            yield parts[first], parts[second], reason
    if not config.egress.shows_cohorts:
        noised = parts[noised]
        if masked in parts:
            yield f"{noised} and {masked}", "fraction", "a random cohort may be too small to mask"
        if config.clock.spread is not None:
            yield f"{noised} and fraction", "clock.spread", "a round's time shows the secret cohort"
        for key in ("dropout", "stragglers"):
            if getattr(config.faults, key):
                yield noised, f"faults.{key}", "sampled clients would no longer be independent"
