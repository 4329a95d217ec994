"""At a site: the only source of noise, which gives none that the ledger has not counted."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from conf.schema import Local, Privacy
from strategies.parts.accountant import Releases, epsilon_of
from strategies.parts.privacy import KEY_BYTES
from strategies.parts.records.ledger import Entry, Kind, Ledger
from strategies.parts.records.terms import Terms
from task.training.dp_sgd import DpSgd
from task.training.schedule import step_count
from task.training.trainer import Turn


@dataclass
class Curator:
    settings: Privacy
    terms: Terms
    ledger: Ledger
    run: str
    key: bytes | None = field(repr=False)
    """A simulation's. A real site makes a secret for each release, and keeps none."""
    shares_scores: bool = True
    _occasion: bytes = b""

    def hear(self, client: int, weights: bytes, orders: Mapping[str, object]) -> None:
        """Tie a simulation's noise to the whole message, so that no other one can share it."""
        if self.key:
            digest = hashlib.sha256(weights)
            for name, value in [("client", client), *sorted(orders.items())]:
                text = value if isinstance(value, bytes) else repr(value).encode()
                digest.update(name.encode() + hashlib.sha256(text).digest())
            self._occasion = digest.digest()

    def training(self, local: Local, rows: int, turn: Turn) -> DpSgd:
        terms, steps = self.terms, step_count(local, rows, turn.work)
        secret = self._charged("steps", turn.round, Releases(terms.rate, terms.noise, steps))
        return DpSgd(terms.rate, self.settings.clip, terms.noise, secret)

    def scoring(self, server_round: int) -> bytes | None:
        """Return the secret for one release of scores, if the policy and the budgets allow it."""
        if not (self.shares_scores and self.terms.score_noise):
            return None
        release, budget = Releases(1.0, self.terms.score_noise, 1), self.settings.budget
        spent = [entry.releases for entry in self.ledger.entries(self.run)]
        if self.ledger.shortfall([release]) or (
            budget and epsilon_of([*spent, release], self.settings.delta) > budget[1]
        ):
            return None
        return self._charged("scores", server_round, release)

    def count(self, kind: Kind) -> int:
        """Return how many releases of this kind the run has had."""
        return sum(entry.times for entry in self.ledger.entries(self.run) if entry.kind == kind)

    def _charged(self, kind: Kind, server_round: int, releases: Releases) -> bytes:
        secret = secrets.token_bytes(KEY_BYTES)
        if self.key:
            secret = self._occasion = hmac.digest(self.key, self._occasion, "sha256")
        name = hmac.digest(secret, b"ledger", "sha256")[:12].hex()
        self.ledger.charge(
            Entry(run=self.run, round=server_round, kind=kind, id=name, **releases._asdict())
        )
        return secret
