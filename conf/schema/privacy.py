"""`privacy.*`: differential privacy and secure aggregation."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from conf.schema.common import (
    Positive,
    Settings,
)


class Privacy(Settings):
    noise: Annotated[float, Field(ge=0.01, le=1e6)] | None = None
    """Turns on client-level differential privacy. It is the noise multiplier: the noise's standard
    deviation, in units of `privacy.clip`."""
    clip: Annotated[float, Field(gt=0, le=1e9)] = 1.0
    """The largest norm of a client's update. It needs `privacy.noise`."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta at which epsilon is reported."""
    max_epsilon: Positive | None = None
    """A privacy budget: the run ends before a round that would pass it. It needs
    `privacy.noise`."""
    secure_aggregation: bool = False
    """Whether clients mask what they send, so that the server learns only the sum."""
    secure_range: Annotated[float, Field(ge=1, le=1e9)] = 64.0
    """The largest value that can be masked, as a multiple of the model's largest value, or of 1 if
    that is larger."""

    @property
    def is_on(self) -> bool:
        return self.noise is not None or self.secure_aggregation

    @property
    def masks_figures(self) -> bool:
        """Whether sites give their statistics and scores, masked. Noise would not cover them."""
        return self.secure_aggregation and self.noise is None

    @model_validator(mode="after")
    def _has_noise_to_count(self) -> Self:
        if self.noise is None and (self.max_epsilon or self.clip != 1):
            raise ValueError("privacy.clip and privacy.max_epsilon need privacy.noise")
        return self
