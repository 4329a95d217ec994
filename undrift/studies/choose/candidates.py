"""Who takes part: the candidates that suit the data and the fixed settings, and the references."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from conf.compose import applicable, compose_jobs
from conf.defaults import has_default_model
from conf.errors import BadInputError
from conf.overrides import Overrides, parse
from conf.schema import Is
from conf.settings import has
from conf.validation import flatten
from server_app.startup.resuming import identity
from task.targets import find_target
from undrift.experiments.sweep.space import Study, read_studies
from undrift.report.commands import is_below
from undrift.studies.backend import Backend
from undrift.studies.choose.data_facts import facts_of
from undrift.studies.choose.preset import Arguments, Candidate, Preset, by_key
from undrift.studies.choose.references import (
    POOLED,
    REFERENCES,
    TREES,
    as_pooled,
    without_federation,
)
from undrift.studies.choose.sequential import ALONE, BASELINE, CONSTANT

log = logging.getLogger("undrift")

FLAT_MODELS = ("linear", "mlp")
"""Either can read what the other does."""


@dataclass(frozen=True)
class Entrant:
    trials: list[Any]
    """A config for each, or the settings of the trees."""
    tuned: list[Overrides]
    """What each trial varies."""
    fixed: Overrides = field(default_factory=dict)
    most_rounds: int | None = None
    """If set, it trains until validation stops improving, for at most so many rounds."""
    follows: str | None = None
    """The candidate whose model it refits or fine-tunes."""
    is_exact: bool = False
    """Whether it solves for its model, which takes few rounds."""

    def trial(self, facts: Mapping[str, Any]) -> Any:
        """Return the trial that a split picked, with the rounds that validation asked for."""
        trial, rounds = self.trials[facts["trial"]], self._rounds(facts)
        return trial.model_copy(update=rounds) if rounds else trial

    def settings(self, facts: Mapping[str, Any]) -> Overrides:
        return self.tuned[facts["trial"]] | self._rounds(facts)

    def _rounds(self, facts: Mapping[str, Any]) -> Overrides:
        return {"rounds": facts["rounds"]} if self.most_rounds and "rounds" in facts else {}


class CandidateSet:
    """Raises `BadInputError` for whatever would stop every candidate."""

    def __init__(
        self, given: Arguments, preset: Preset, trials: int, backend: Backend | None = None
    ) -> None:
        self.candidates: dict[str, Entrant] = {}
        self.references: dict[str, Entrant] = {}
        self.left_out: dict[str, str] = {}
        self._given, self._trials, self._most_rounds = given, trials, preset.most_rounds
        self._shared = {key: a for key, a in given.items() if not is_below(key, ["strategy"])}
        config = _study(self._shared | {"strategy": f"strategy={BASELINE}"}).config
        self.data = data = facts_of(config, backend)
        self.problem, self.fingerprint, self.facts = data.problem, data.fingerprint, data.summary()
        self.is_cross_validated, self.has_fixed_test = data.is_cross_validated, data.has_fixed_test
        is_typed = any(is_below(key, ["model", "init"]) for key in given)
        is_usual = config.model.name in FLAT_MODELS and has_default_model(config)
        has_models = any(each.model for each in preset.candidates.values())
        self._is_model_open = has_models and is_usual and not is_typed
        self._defaults = flatten(config.model_dump())
        # A pretrained model's rate is for AdamW, which giving a rate would otherwise turn off.
        optimiser = ["local.optimizer=adamw"] * (config.local.optimizer == "adamw")
        self._common = by_key([*optimiser, *preset.arguments], self._defaults)
        self._add_candidates(self._named(preset))
        self._add_references(preset)

    def _named(self, preset: Preset) -> dict[str, Candidate]:
        given = self._given
        if "strategy._target_" in given:
            [target] = parse([given["strategy._target_"]])[0].values()
            base = [given["strategy"]] if "strategy" in given else []
            return {str(target).rpartition(".")[2]: Candidate(arguments=base)}
        if "strategy" not in given:
            return preset.candidates
        names = [str(job["strategy"]) for job in parse([given["strategy"]], multirun=True)]
        always: dict[str, Any] = {"at_least": {}, "at_most": {}}
        known = {name: each.model_copy(update=always) for name, each in preset.candidates.items()}
        return {n: known.get(n) or Candidate(arguments=[f"strategy={n}"]) for n in names}

    def _add_candidates(self, named: Mapping[str, Candidate]) -> None:
        told, seen = dict[str, list[tuple[int, str]]](), dict[str, str]()
        refusals, used = [], set[str]()
        for name, candidate in named.items():
            own = by_key(candidate.arguments, self._defaults)
            if name in (*REFERENCES, "runner_up") or any(has(key, Is.PROBLEM) for key in own):
                raise BadInputError(f"the candidate {name} has a reference's name or other data")
            if candidate.model not in (None, model := self.problem.model.name):
                if not self._is_model_open:
                    self.left_out[name] = f"it needs model={candidate.model}, and yours is {model}"
                    continue
                own["model"] = f"model={candidate.model}"
            if why := candidate.why_not(self.facts) or self._conflict(own):
                self.left_out[name] = why
                continue
            used |= (arguments := self._arguments(own, candidate.without)).keys()
            entrant = self._entrant(name, arguments)
            if (twin := seen.setdefault(identity(entrant.trials[0]), name)) != name:
                self.left_out[name] = f"with these settings it is {twin}"
                continue
            try:
                with _recorded() as told[name]:
                    self.data.set_up(entrant.trials[0])
                self.candidates[name] = self._following(entrant, candidate.follows)
            except BadInputError as error:
                refusals.append(error)
                self.left_out[name] = error.with_notes()
        for key in self._given.keys() - used - {"strategy"} if used else ():
            _study(self._shared | {key: self._given[key]})  # which says whose setting it is
            raise BadInputError(f"no candidate has the setting {key}")
        if not self.candidates:
            why = "; ".join(f"{name}: {why}" for name, why in self.left_out.items())
            raise refusals[0] if refusals else BadInputError(f"no candidate suits: {why}")
        _tell({name: told[name] for name in self.candidates})

    def _following(self, entrant: Entrant, name: str | None) -> Entrant:
        """It trains by itself where the user's settings make the two differ, or under privacy."""
        if not (source := self.candidates.get(name or "")) or source.follows:
            return entrant
        own, theirs = entrant.trials[0], source.trials[0]
        plain = own.model_copy(update={"refit": theirs.refit, "personal": theirs.personal})
        is_same = (plain, entrant.tuned) == (theirs, source.tuned) and theirs.refit.name == "none"
        is_after = getattr(own.refit, "when", "after") == "after" and not own.local.own_buffers
        is_plain = own.egress.is_unrestricted and own.local.schedule == "constant"
        return replace(entrant, follows=name) if is_same and is_after and is_plain else entrant

    def _conflict(self, own: Arguments) -> str | None:
        for key in own.keys() & self._shared.keys():
            if not any(mark in own[key] for mark in ",(") and own[key] != self._shared[key]:
                return f"it needs {own[key]}, and you gave {self._shared[key]}"
        return None

    def _arguments(self, own: Arguments, without: Sequence[str]) -> Arguments:
        """The user's come last, and each strategy gets only those of its settings that it has."""
        typed = {k: a for k, a in self._given.items() if k != "strategy"}  # which names candidates
        chosen = parse([own.get("strategy", f"strategy={BASELINE}")])[0]
        has = applicable(chosen | dict.fromkeys(typed.keys() - self._shared))
        given = {k: a for k, a in typed.items() if k in self._shared or k in has}
        common = {k: a for k, a in self._common.items() if k not in without}
        return common | own | given

    def _entrant(self, name: str, arguments: Arguments) -> Entrant:
        study = _study(arguments)
        for key in study.space:
            if is_below(key, ["privacy"]) and key != "privacy.clip":
                raise BadInputError(
                    f"tuning {key} would pick the least privacy; give it one value, or plot score "
                    "against epsilon with undrift run -m"
                )
        draws = study.spread_over(self._trials)
        jobs = [study.overrides(draw) for draw in draws]
        configs = [compose_jobs([job])[0][1] for job in jobs]
        tuned = [{key: job[key] for key in study.space if key in job} for job in jobs]
        first = configs[0]
        is_exact = not getattr(find_target(first.strategy["_target_"]), "trains_clients", True)
        # Under privacy and schedules, the number of rounds is part of the plan.
        is_free = first.egress.updates == "exact" and first.local.schedule == "constant"
        is_free &= not ("rounds" in arguments or first.early_stopping.patience or is_exact)
        most = first.rounds * self._most_rounds if is_free and self._most_rounds > 1 else None
        return Entrant(configs, tuned, study.fixed, most, is_exact=is_exact)

    def _add_references(self, preset: Preset) -> None:
        data, arguments = self.data, self._common | self._shared
        if BASELINE not in self.candidates:
            own = {"strategy": f"strategy={BASELINE}"}
            self.references[BASELINE] = self._entrant(BASELINE, arguments | own)
            self.left_out.pop(BASELINE, None)
        if data.is_private:
            self.left_out[ALONE] = "under privacy.unit=record, sites score only a shared model"
            return
        plain = without_federation(arguments)
        self._add_alone(plain)
        self._add_pooled(plain, preset)
        if data.objective.constant(data.label_counts) is None:
            self.left_out[CONSTANT] = "the Objective has no `constant`"
        else:
            self.references[CONSTANT] = Entrant([{}], [{}])

    def _add_alone(self, plain: Arguments) -> None:
        plain = plain | {"strategy": "strategy=local"}
        if self.data.federation and self.problem.egress.is_masked:  # for the sake of its scores
            plain["privacy.secure_aggregation"] = "privacy.secure_aggregation=true"
        try:
            alone = self._entrant(ALONE, plain)
            models = {each.trials[0].model.name for each in self.candidates.values()}
            # Or a site's gain over training alone might be that of another model.
            if self._is_model_open:
                for model in sorted(models - {self.problem.model.name}):
                    other = self._entrant(ALONE, plain | {"model": f"model={model}"})
                    tuned = [*alone.tuned, *({"model": model} | each for each in other.tuned)]
                    alone = replace(alone, trials=alone.trials + other.trials, tuned=tuned)
            if self.data.federation:
                with _recorded():
                    self.data.set_up(alone.trials[0])
            self.references[ALONE] = alone
        except BadInputError as error:
            self.left_out[ALONE] = error.with_notes()

    def _add_pooled(self, plain: Arguments, preset: Preset) -> None:
        pooled = self._entrant(POOLED, plain | {"strategy": f"strategy={BASELINE}"})
        found = {
            POOLED: replace(pooled, trials=[as_pooled(t, self.problem) for t in pooled.trials])
        }
        if self.data.signature.columns:
            if self.data.objective.offers("trees"):
                found[TREES] = Entrant(settings := preset.trees[: self._trials], settings)
            else:
                self.left_out[TREES] = "the Objective has no `trees`"
        if not self.data.federation:
            self.references |= found


def _study(arguments: Arguments) -> Study:
    first, *others = read_studies([*arguments.values()])
    if others:
        raise BadInputError(
            f"choose takes one problem at a time, and {first.problem} is one of several"
        )
    return first


@contextlib.contextmanager
def _recorded() -> Iterator[list[tuple[int, str]]]:
    lines: list[tuple[int, str]] = []

    def keep(record: logging.LogRecord) -> bool:
        lines.append((record.levelno, record.getMessage()))
        return False

    log.addFilter(keep)
    try:
        yield lines
    finally:
        log.removeFilter(keep)


def _tell(told: Mapping[str, Sequence[tuple[int, str]]]) -> None:
    """Say once what every candidate's set-up said, and by name what only some did."""
    for level, text in dict.fromkeys(line for lines in told.values() for line in lines):
        names = [name for name, lines in told.items() if (level, text) in lines]
        log.log(level, "%s%s", f"{', '.join(names)}: " * (len(names) < len(told)), text)
