"""What may leave a site under a run's privacy settings. Both apps ask `config.egress`."""

import functools
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from conf.schema.privacy import Privacy


class Form(IntEnum):
    """The form in which a kind of value leaves. Only `WITHHELD` is false."""

    WITHHELD = 0
    MASKED = 1
    """As a term of a sum under secure aggregation, and never alone."""
    PLAIN = 2

    def allows(self, is_masked: bool) -> bool:
        return self is (Form.MASKED if is_masked else Form.PLAIN)


@dataclass(frozen=True)
class Egress:
    updates: Literal["exact", "clipped", "noised"]
    """The server adds noise to `clipped` updates. `noised` ones come from DP-SGD at the site."""
    is_masked: bool
    """Whether reports and answers leave under secure aggregation."""
    sums: Form
    """Exact sums over training rows: the loss, label counts, statistics, answers to queries."""
    real_scores: Form
    """Exact scores of held-out rows, at a real site."""
    simulated_scores: Form
    """The same at a simulated site, whose rows the run holds anyway."""
    noised_scores: Form
    """A noisy histogram of the final model's outputs, which epsilon counts."""
    names: Form
    """The names of its labels and categories."""
    shows_lone_names: bool
    """Whether those include a name that a single row has."""
    shows_cohorts: bool
    """Whether a record may show who took part in a round, or how many did."""

    def scores(self, is_real: bool) -> Form:
        return self.real_scores if is_real else self.simulated_scores

    @property
    def is_unrestricted(self) -> bool:
        return self.sums is Form.PLAIN

    @property
    def has_ledger(self) -> bool:
        """Whether a site adds the noise itself, and so counts its releases and tells the counts."""
        return self.updates == "noised"


@functools.lru_cache(maxsize=8)
def egress_of(privacy: Privacy, has_schema: bool, samples_clients: bool) -> Egress:
    """A schema makes the names public."""
    allowed = Form.MASKED if privacy.secure_aggregation else Form.PLAIN
    updates: Literal["exact", "clipped", "noised"] = "exact"
    if privacy.is_noised:
        updates = "noised" if privacy.hides_records else "clipped"
    exact = Form.WITHHELD if privacy.is_noised else allowed
    return Egress(
        updates=updates,
        is_masked=privacy.secure_aggregation,
        sums=exact,
        real_scores=exact,
        simulated_scores=Form.WITHHELD if privacy.hides_clients else allowed,
        noised_scores=allowed if privacy.hides_records else Form.WITHHELD,
        names=Form.PLAIN if has_schema else allowed,
        shows_lone_names=has_schema or not privacy.hides_clients,
        # Client-level epsilon takes credit for sampling, so it holds only while that is secret.
        shows_cohorts=not (privacy.hides_clients and samples_clients),
    )
