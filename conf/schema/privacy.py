"""`privacy.*`: differential privacy and secure aggregation."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from conf.schema.common import (
    Positive,
    Settings,
)


class Privacy(Settings):
    noise: Annotated[float, Field(ge=0.01, le=1e6)] | None = None
    clip: Annotated[float, Field(gt=0, le=1e9)] = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_epsilon: Positive | None = None
    secure_aggregation: bool = False
    secure_range: Annotated[float, Field(ge=1, le=1e9)] = 64.0

    @property
    def is_on(self) -> bool:
        return self.noise is not None or self.secure_aggregation

    @model_validator(mode="after")
    def _has_noise_to_count(self) -> Self:
        if self.noise is None and (self.max_epsilon or self.clip != 1):
            raise ValueError("privacy.clip and privacy.max_epsilon need privacy.noise")
        return self
