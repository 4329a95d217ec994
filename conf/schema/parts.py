"""`server_opt.*`, `codec.*`, `attack.*` and `refit.*`: what goes with any algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from conf.schema.common import (
    BelowOne,
    Count,
    Positive,
    Settings,
    Share,
)


class _Scheduled(Settings):
    warmup_rounds: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The server's learning rate rises in a line over this many rounds."""
    decay_rounds: Count | None = None
    """It then falls in a line, to reach zero after this round. With null it stays."""


class ServerSgd(_Scheduled):
    name: Literal["sgd"]
    lr: Positive
    """The server's learning rate, which multiplies its step."""


class ServerMomentum(_Scheduled):
    name: Literal["momentum"]
    lr: Positive
    """The server's learning rate, which multiplies its step."""
    beta: BelowOne
    """The momentum of the server's step."""


class ServerAdagrad(_Scheduled):
    name: Literal["adagrad"]
    lr: Positive
    """The server's learning rate, which multiplies its step."""
    tau: Positive
    """Added to the root of the second moment before dividing, like Adam's epsilon."""


class ServerAdam(_Scheduled):
    name: Literal["adam", "yogi"]
    lr: Positive
    """The server's learning rate, which multiplies its step."""
    beta1: BelowOne
    """The decay of the first moment, the moving mean of the steps."""
    beta2: BelowOne
    """The decay of the second moment, which follows the squared steps."""
    tau: Positive
    """Added to the root of the second moment before dividing, like Adam's epsilon."""


class Off(Settings):
    name: Literal["none"]


class Quantize(Settings):
    name: Literal["quantize"]
    bits: Annotated[int, Field(ge=2, le=16)]
    """Bits sent for each value."""


class Sparsify(Settings):
    name: Literal["topk", "randk"]
    ratio: Share
    """The share of the values that are sent."""


class LabelFlip(Settings):
    name: Literal["label_flip"]
    fraction: BelowOne
    """The share of the clients that attack. The seed picks them."""


class UpdateAttack(Settings):
    name: Literal["sign_flip", "gaussian", "lie"]
    fraction: BelowOne
    """The share of the clients that attack. The seed picks them."""
    scale: Annotated[float, Field(gt=0, le=1e9)]
    """The attack's strength. For `sign_flip` and `gaussian` it is the forged update's norm over the
    honest one's; for `lie`, the standard deviations below the mean."""


class Ridge(Settings):
    name: Literal["ridge"]
    when: Literal["after", "before", "both"]
    """`after` the last round, for the final model alone; `before` the first, so that training
    starts from a good head; or `both`."""
    penalty: Positive | None
    """What the squared weights cost beside the summed squared error, as scikit-learn's `alpha`.
    With null it is chosen from the same sums, by generalised cross-validation."""


ServerOpt = Annotated[
    ServerSgd | ServerMomentum | ServerAdagrad | ServerAdam, Field(discriminator="name")
]
Codec = Annotated[Off | Quantize | Sparsify, Field(discriminator="name")]
Attack = Annotated[Off | LabelFlip | UpdateAttack, Field(discriminator="name")]
Refit = Annotated[Off | Ridge, Field(discriminator="name")]
MEAN = {"name": "mean", "_target_": "strategies.parts.aggregator.Mean"}
PLAIN_STEP = ServerSgd(name="sgd", lr=1.0)
