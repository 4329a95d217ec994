"""`privacy.*`: differential privacy and secure aggregation."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from conf.schema.common import (
    Count,
    Positive,
    Settings,
)
from conf.schema.traits import Is

LEAST_NOISE, MOST_NOISE = 0.01, 1e6
Delta = Annotated[float, Field(gt=0, lt=1)]


class Privacy(Settings):
    unit: Literal["client", "record"] = "client"
    """What differential privacy hides. With `client` the server adds noise that hides a whole
    client. With `record` each client adds noise that hides any one of its rows (DP-SGD)."""
    epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None = None
    """Turns on differential privacy, with the least noise that keeps epsilon within this target.
    The run ends before a round that would pass it."""
    noise: Annotated[float, Field(ge=LEAST_NOISE, le=MOST_NOISE)] | None = None
    """Turns on differential privacy with this noise multiplier, in place of a target: the noise's
    standard deviation, in units of `privacy.clip`."""
    clip: Annotated[float, Field(gt=0, le=1e9)] = 1.0
    """The largest norm of a client's update, or with `privacy.unit=record` of a row's gradient."""
    delta: Delta = 1e-5
    """The delta at which epsilon is reported."""
    max_epsilon: Annotated[Positive | None, Is.RESUMABLE] = None
    """A privacy budget: the run ends before a round that would pass it."""
    planned_rounds: Count | None = None
    """The rounds over which `privacy.epsilon` is spread. With null it is the `rounds` that the run
    begins with; set more to leave room for a resume."""
    min_signal: Annotated[float, Field(ge=0), Is.OPERATIONAL] = 0.0
    """With `privacy.unit=client`, a run does not start if all its updates together cannot reach
    this multiple of its noise. With 0 it starts anyway."""
    score_share: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    """With `privacy.unit=record`, about what share of the budget real sites spend on the final
    model's scores. With 0 they send none."""
    secure_aggregation: bool = False
    """Whether clients mask what they send, so that the server learns only the sum."""
    secure_range: Annotated[float, Field(ge=1, le=1e9), Is.OPERATIONAL] = 64.0
    """The largest value that can be masked, as a multiple of the model's largest value, or of 1 if
    that is larger."""

    @property
    def is_noised(self) -> bool:
        return self.noise is not None or self.epsilon is not None

    @property
    def hides_clients(self) -> bool:
        return self.is_noised and self.unit == "client"

    @property
    def hides_records(self) -> bool:
        return self.unit == "record"

    @property
    def budget(self) -> tuple[str, float] | None:
        """The setting that limits epsilon, and its value."""
        given = {f"privacy.{key}": getattr(self, key) for key in ("epsilon", "max_epsilon")}
        return min(((k, v) for k, v in given.items() if v), key=lambda p: p[1], default=None)

    @model_validator(mode="after")
    def _has_noise_to_count(self) -> Self:
        if self.noise and self.epsilon:
            raise ValueError("privacy.epsilon decides privacy.noise; set one or the other")
        if self.hides_records and not self.is_noised:
            raise ValueError("privacy.unit=record needs a target, such as privacy.epsilon=1")
        if not self.is_noised and (self.max_epsilon or self.clip != 1):
            raise ValueError(
                "privacy.clip and privacy.max_epsilon need privacy.noise or privacy.epsilon"
            )
        return self
