"""Score any method within sites, on the held-out rows of one split."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from conf.schema import Config
from server_app.storage.run_folder import RunFolder
from strategies.runtime.comparison_queries import ComparedScores
from strategies.transport.state_store import StateStore
from task.data.blocks import BLOCKS, blocks_of
from task.data.examples import Examples
from task.data.parts import Parts
from task.data.signature import Signature
from task.data.splitting import units_of
from task.export import import_model
from task.files import Arrays
from task.loading.pooling import load_all
from task.loading.shares import Shares
from task.loading.sites import site_paths
from task.objectives.lookup import objective_for
from task.objectives.scored_rows import ScoredRows
from task.predictor import Predictor
from task.seeds import stream
from task.training.trainer import Trainer
from undrift.statistics.jackknife import Scored
from undrift.studies.choose.site_answers import (
    ALL_ROWS,
    MOST_TALLIED,
    Tested,
    merit_from,
    scores_from,
)

Outputs = Callable[[str], np.ndarray]
"""A method's outputs for the rows of `val` or `test`."""


class HeldOut:
    def __init__(self, problem: Config, signature: Signature | None = None) -> None:
        """`problem` is the federation's config, whoever is scored: a pooled run has no sites.

        A run's `signature` says how it scaled the columns, which `init` and privacy change.
        """
        is_own = problem.init or problem.site_files
        self.data = data = load_all(problem.data, signature if is_own else None)
        self.clients = [*range(problem.clients or 1)]
        if problem.site_files and problem.clients != 1:  # of which some may sit out
            names = enumerate(site_paths(problem.site_files))
            self.clients = [client for client, name in names if name in data.raw.site_names]
        self.shares = Shares(data, problem.partition, len(self.clients), problem.seed)
        self.objective = objective_for(problem.task, data.signature, problem.metric)
        self.objective.class_weights = ()  # they are one model's, and `under` gives them
        self.names: Sequence[str] = self.shares.site_names
        """Of real sites. Empty where a partition simulates the clients."""
        self.invited = [*site_paths(problem.site_files)] if problem.site_files else self.names
        """The same, with those that sit out."""
        self._problem = problem

    def under(self, class_weights: Sequence[float] | None) -> Self:
        """Return what scores a model that was trained with these."""
        scorer = copy.copy(self)
        scorer.objective = copy.copy(self.objective)
        scorer.objective.class_weights = class_weights or ()
        return scorer

    def outputs_of(self, run: Path) -> Outputs:
        """Predict each row with the model that its client is left with."""
        exported, summary = import_model(run), RunFolder(run).summary() or {}
        config = exported.config
        trainer = Trainer.for_run(
            config.training, exported.signature, config.device, model=exported.model
        )
        shared = exported.predictor or Predictor([trainer.initial])

        def outputs(split: str) -> np.ndarray:
            examples, parts = self.data.held_out[split], self.shares.held_out[split]
            # A deployed site predicts its own rows, and other batches would round differently.
            if not (summary["has_own_models"] or self._problem.site_files) or not len(examples):
                return shared.outputs(trainer, examples)
            each = []
            for client, rows in zip(self.clients, parts, strict=True):
                if len(rows):
                    own = StateStore.of(run, client).predictor(max(1, summary["rounds"]))
                    each.append((own or shared).outputs(trainer, examples.select(rows)))
            return np.concatenate(each)[np.concatenate(parts).argsort()]

        return outputs

    def merit(self, outputs: Outputs) -> tuple[float, float]:
        """Return what tuning maximises: the validation score, and then the loss for ties."""
        if self._problem.site_files:
            answers = self._answers(ComparedScores(split="val"), outputs("val"))
            return merit_from(answers, self.objective)
        rows, sites = self._scored("val", outputs("val")), self._sites("val")
        return rows.merit(self._combined(self._each(rows, sites), sites))

    def tested(self, outputs: np.ndarray, has_tallies: bool) -> Tested:
        if self._problem.site_files:
            query = ComparedScores.of_test(self.objective, has_tallies)
            return scores_from(self._answers(query, outputs))
        each = self.by_site(outputs)
        return Tested(each, self.compared(each), self.tallies(outputs) if has_tallies else {})

    def _answers(self, query: ComparedScores, outputs: np.ndarray) -> list[Arrays]:
        """Return what each of `task.sites` would answer. One that sits out keeps its place."""
        problem, scored = self._problem, self._scored(query.split, outputs)
        examples, answers = self.data.held_out[query.split], [query.blank()] * len(self.invited)
        min_rows = 1 if problem.egress.has_ledger else problem.policy.min_rows
        for client, rows in zip(self.clients, Parts(self._sites(query.split)), strict=False):
            if len(rows):
                own = scored.select(rows), examples.select(rows)
                answers[client] = query.answer(*own, problem.seed, client, min_rows)
        return answers

    def by_site(self, outputs: np.ndarray) -> Scored:
        rows, sites = self._scored("test", outputs), self._sites("test")
        blocks, scores = self._blocks(self.data.test, sites), self._each(rows, sites)
        without = np.repeat(scores[:, None], BLOCKS, 1)
        for block in np.unique(blocks):
            losing = np.unique(sites[blocks == block])
            kept = (blocks != block) & np.isin(sites, losing)
            without[losing, block] = self._each(rows.select(kept), sites[kept])[losing]
        pairs = np.unique([sites, units_of(self.data.test)], axis=1)
        return Scored(scores, without, np.bincount(pairs[0], minlength=len(scores)))

    def compared(self, each: Scored) -> Scored:
        """Simulated clients are others in each split, so they count as one site."""
        if self.names:
            return each
        sites = self._sites("test")
        blocks = self._blocks(self.data.test, sites)
        without = [self._combined(each.without[:, n], sites[blocks != n]) for n in range(BLOCKS)]
        score = self._combined(each.scores, sites)
        return Scored(
            np.array([score]), np.array([without]), np.array([units_of(self.data.test).max() + 1])
        )

    def tallies(self, outputs: np.ndarray) -> Arrays:
        """Return what curves follow from, as `SITE.NAME`: for each real site if they are few."""
        rows = self._scored("test", outputs)
        tallies = {ALL_ROWS: rows.tally}
        if 0 < len(self.names) * sum(a.size for a in rows.tally.values()) <= MOST_TALLIED:
            tallies = {site: own.tally for site, own in rows.by_site(self._sites("test"))}
        return {f"{site}.{k}": v for site, tally in tallies.items() for k, v in tally.items()}

    def rows(self) -> list[int]:
        """Return how many rows each site has in all."""
        if not self.names:
            held_out = (parts.sizes for parts in self.shares.held_out.values())
            return sum(held_out, self.shares.train.sizes).tolist()
        splits = (self.data.train, self.data.validation, self.data.test)
        sites = np.concatenate([np.asarray(split.sites) for split in splits])
        return np.bincount(sites, minlength=len(self.names)).tolist()

    def _sites(self, split: str) -> np.ndarray:
        rows = self.data.held_out[split]
        return np.asarray(rows.sites) if self.names else self.shares.held_out[split].owners

    def _scored(self, split: str, outputs: np.ndarray) -> ScoredRows:
        return ScoredRows(self.objective, self.data.held_out[split].labels, outputs)

    def _each(self, rows: ScoredRows, sites: np.ndarray) -> np.ndarray:
        scores = np.full(len(self.names) or self.shares.clients, np.nan)
        found = rows.metric_by_site(sites)
        scores[[*found]] = [*found.values()]
        return scores

    def _combined(self, scores: np.ndarray, sites: np.ndarray) -> float:
        """Real sites count equally, and simulated clients by their rows."""
        rows = np.bincount(sites, minlength=len(scores))
        weights = np.sign(rows) if self.names else rows
        total = weights[~np.isnan(scores)].sum()
        return float(np.nansum(scores * weights) / total) if total else np.nan

    def _blocks(self, test: Examples, sites: np.ndarray) -> np.ndarray:
        """Rows of one group, or near in time, are not independent, so they are left out as one."""
        chance = stream(self._problem.seed, "blocks").random(len(test))
        return blocks_of(sites, units_of(test), chance if test.times is None else test.times)
