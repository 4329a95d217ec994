"""What the apps need of Flower beyond its public API. An upgrade of Flower starts here."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    Key,
    Stage,
)
from flwr.compat.common import recorddict_compat as compat
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.serverapp import Grid
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message, verify_signature

if TYPE_CHECKING:
    from flwr.superlink.grid import HttpGrid

__all__ = [
    "MAIN_CONFIGS_RECORD",
    "MAIN_PARAMS_RECORD",
    "RECORD_KEY_CONFIGS",
    "RECORD_KEY_STATE",
    "ClientAppCallable",
    "ClientProxy",
    "ErrorCode",
    "GridClientProxy",
    "Key",
    "Stage",
    "WorkflowKey",
    "compat",
    "is_in_memory",
    "is_remote",
    "public_key_to_bytes",
    "replace_mask_generator",
    "sign_message",
    "verify_signature",
]


def is_in_memory(grid: Grid) -> bool:
    """Whether this is the grid of Flower's simulation."""
    return _is_kind(grid, "InMemoryGrid")


def is_remote(grid: Grid) -> TypeGuard["HttpGrid"]:
    return _is_kind(grid, "HttpGrid")


def _is_kind(grid: Grid, kind: str) -> bool:
    # Importing Flower's grids takes half a second, and none can exist until that is done.
    module = sys.modules.get("flwr.superlink.grid")
    return module is not None and isinstance(grid, getattr(module, kind))


def replace_mask_generator(half: Callable[..., object], draw: Callable[..., object]) -> None:
    """Make SecAgg+'s mod or workflow, which has no hook for this, get its masks from `draw`."""
    vars(sys.modules[half.__module__])["pseudo_rand_gen"] = draw
