"""A site's sampling rate and noise. The site and the server each derive them from the settings."""

from dataclasses import dataclass
from typing import Self

from conf.schema import Local, Privacy
from strategies.privacy.accountant import Releases, epsilon_of, noise_for
from task.objectives.base import Objective
from task.training.schedule import epoch_steps, step_count

EPSILON_RANGE = 0.01, 100.0
"""Within which the scores' noise follows the budget."""


@dataclass(frozen=True)
class Terms:
    rate: float
    """Each row's chance to be in a step, such that an epoch expects to meet it once."""
    noise: float
    round_steps: int
    score_noise: float | None
    """The deviation of the noise on each count behind the scores, if any are sent."""

    @classmethod
    def of(cls, privacy: Privacy, local: Local, rows: int, has_scores: bool) -> Self:
        rate, steps = 1 / epoch_steps(local, max(1, rows)), step_count(local, rows)
        planned, score_noise = steps * (privacy.planned_rounds or 1), None
        if has_scores:
            whole = privacy.epsilon or epsilon_of(
                [Releases(rate, privacy.noise or 0, planned)], privacy.delta
            )
            whole = min(max(whole, EPSILON_RANGE[0]), EPSILON_RANGE[1])
            # Gaussian releases add up in the inverse square of their noise.
            score_noise = noise_for(whole, privacy.delta, 1.0, 1) / privacy.score_share**0.5
        beside = (Releases(1.0, score_noise, 1),) if score_noise else ()
        noise = privacy.noise or noise_for(
            privacy.epsilon or 0, privacy.delta, rate, planned, beside
        )
        return cls(rate, noise, steps, score_noise)

    def releases(self, steps: int, scorings: int = 0) -> list[Releases]:
        scores = [Releases(1.0, self.score_noise, scorings)] if self.score_noise else []
        return [Releases(self.rate, self.noise, steps), *scores]


def has_noised_scores(
    privacy: Privacy, objective: Objective | type[Objective], is_real: bool
) -> bool:
    """`is_real` says that the sites are no simulation, and keep their own data."""
    return is_real and bool(privacy.score_share) and objective.offers("cells")
