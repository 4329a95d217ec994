"""At a site: the only source of noise, which gives none that the ledger has not counted."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from conf.schema import Local, Privacy
from strategies.privacy.accountant import Releases, epsilon_of
from strategies.privacy.ledger import Entry, Kind, Ledger, SpentError
from strategies.privacy.terms import Terms
from strategies.transport.protocol import Spending
from task.files import KEY_BYTES
from task.training.dp_sgd import DpSgd
from task.training.schedule import step_count
from task.training.trainer import Turn


class OverBudgetError(SpentError):
    """The run's own budget does not allow a release."""


@dataclass
class NoiseSource:
    settings: Privacy
    terms: Terms
    ledger: Ledger
    run: str
    key: bytes | None = field(repr=False)
    """A simulation's. A real site makes a secret for each release, and keeps none."""
    shares_scores: bool = True
    rows: int | None = None
    """The training rows that the site has told of, where the true number is secret."""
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
        terms, steps = self.terms, step_count(local, self.rows or rows, turn.work)
        scores = terms.releases(0, self.shares_scores)  # for which the run leaves room
        releases = Releases(terms.rate, terms.noise, steps)
        secret = self._charged("steps", turn.round, releases, scores)
        return DpSgd(terms.rate, self.settings.clip, terms.noise, secret, self.rows)

    def scoring(self, server_round: int) -> bytes | None:
        """Return the secret for one release of scores, if the policy and the budgets allow it."""
        if not (self.shares_scores and self.terms.score_noise):
            return None
        try:
            return self._charged("scores", server_round, Releases(1.0, self.terms.score_noise, 1))
        except SpentError:
            return None

    def count(self, kind: Kind) -> int:
        """Return how many releases of this kind the run has had."""
        return _count(self.ledger.entries(self.run), kind)

    def _charged(
        self, kind: Kind, server_round: int, releases: Releases, later: Sequence[Releases] = ()
    ) -> bytes:
        secret = secrets.token_bytes(KEY_BYTES)
        if self.key:
            secret = self._occasion = hmac.digest(self.key, self._occasion, "sha256")
        name = hmac.digest(secret, b"ledger", "sha256")[:12].hex()
        entry = Entry(run=self.run, round=server_round, kind=kind, id=name, **releases._asdict())
        self._hold_to_budget(entry, later)
        self.ledger.charge(entry)
        return secret

    def _hold_to_budget(self, entry: Entry, later: Sequence[Releases]) -> None:
        """After a kill, only the ledger knows all that the run has spent."""
        if not (budget := self.settings.budget):
            return
        earlier = self.ledger.entries(self.run)
        if any(each.id == entry.id for each in earlier):
            return
        spent = [*(each.releases for each in earlier), entry.releases, *later]
        if epsilon_of(spent, self.settings.delta) > budget[1]:
            raise OverBudgetError(f"repeating a round that was lost would pass {budget[0]}")


def spending_of(ledger: Ledger, run: str) -> Spending:
    entries = ledger.entries(run)
    return Spending(steps=_count(entries, "steps"), scorings=_count(entries, "scores"))


def _count(entries: Sequence[Entry], kind: Kind) -> int:
    return sum(entry.times for entry in entries if entry.kind == kind)
