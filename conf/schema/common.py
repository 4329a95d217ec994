"""Types and ranges that several blocks share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_CLIENTS = 1_000_000
MAX_SITES = 100_000
"""Clients that each bring rows of their own."""
MAX_WORKERS = 1024
MAX_WIDTH = 16_384
Count = Annotated[int, Field(ge=1, le=10**9)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]


class Settings(BaseModel):
    """A frozen block of settings that refuses unknown keys and loosely typed values."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )

    def without_effect(self) -> dict[str, str]:
        """Return the dotted keys that these values leave unused, and under what condition."""
        return {}

    @classmethod
    def comparable(cls, block: dict[str, Any]) -> dict[str, Any]:
        """Return a stored block in the one form that all its spellings share."""
        return block


class Custom(Settings):
    """Names a user's own code. Every other key is passed to it."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    name: Literal["custom"]
    target_: str = Field(alias="_target_")
    """Your own code, as `MODULE.NAME`: a function that loads a task's data, an `nn.Module`
    subclass, or a Flower Datasets partitioner. Pass it arguments as `+GROUP.KEY=VALUE`."""


# Hydra reads a column called 2024 as a number, and one name is as good as a list of one.
Title = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]
Titles = Annotated[list[Title], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
