"""Under a frozen body, compute each example's features once, and feed the head with those."""

import functools
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from conf.schema import Precision
from task.data.examples import Examples, unlabelled
from task.files import DamagedError, checksum, load_state, save_state
from task.models.pretrained.base import Pretrained
from task.training import schedule
from task.training.feeding import Features, Feeder
from task.training.passes import autocast
from task.training.pixels import Pixels

log = logging.getLogger("undrift")

BLOCK, BATCH = 2048, 32
"""Stored examples in a file, and in a pass. Both are fixed, since they decide the rounding."""


class _Table:
    """The features of all examples that are stored in one array, whoever holds them."""

    def __init__(self, examples: Examples, width: int) -> None:
        self.stored = unlabelled(examples.inputs, examples.offsets)
        self.values = np.empty((len(self.stored), width), np.float32)
        self.is_known = np.zeros(-(-len(self.stored) // BLOCK), bool)
        self.file: str | None = getattr(examples.inputs.base, "filename", None)
        """Of the data cache, beside which the features are kept for other processes and runs."""


class FeatureFeeder(Feeder):
    gives_features = True

    def __init__(
        self, device: torch.device, pixels: Pixels | None, model: Pretrained, precision: Precision
    ) -> None:
        super().__init__(device, pixels)
        self._model, self._autocast = model, functools.partial(autocast, device, precision)
        self._modules, self._tables = list(model.modules()), list[_Table]()
        self._width: int | None = None
        *others, last = model.head_layers
        is_whole = all(weight.requires_grad for weight in last.parameters())
        self._is_linear = not others and isinstance(last, torch.nn.Linear) and is_whole

    def inputs(
        self, examples: Examples, rows: np.ndarray, random: np.random.Generator | None = None
    ) -> list[Tensor]:
        original = functools.partial(super().inputs, examples, rows, random)
        is_augmented = random and self.pixels and self.pixels.augment != "none"
        if is_augmented or self._is_hooked() or not (table := self._table(examples)):
            return original()
        stored = rows if examples.rows is None else examples.rows[rows]
        if not table.is_known[stored // BLOCK].all():
            self._fill(table, np.unique(stored // BLOCK))
        return Features(self.upload(table.values[stored]), original, self._is_linear)

    def _is_hooked(self) -> bool:
        return any(m._forward_hooks or m._forward_pre_hooks for m in self._modules)

    def _table(self, examples: Examples) -> _Table | None:
        for table in self._tables:
            if table.stored.inputs is examples.inputs:
                return table
        if self._width is None:
            self._width = self._probe(super().inputs(examples, np.zeros(1, np.int64)))
        if not self._width:
            return None
        # An array in memory may be a passing copy, which must not be held for ever.
        passing = [table for table in self._tables if not table.file][:-3]
        self._tables = [table for table in self._tables if table not in passing]
        self._tables.append(_Table(examples, self._width))
        return self._tables[-1]

    @torch.no_grad()
    def _probe(self, inputs: list[Tensor]) -> int:
        """Return the width of the features, or 0 if the outputs do not follow from them alone."""
        model = self._model
        with suppress(Exception):  # an architecture that we have not seen may raise anything
            features = model.features(*inputs)
            if torch.allclose(model.from_features(features), model(*inputs), 1e-3, 1e-4):
                return features.shape[1]
        log.info("This model's head cannot be run alone, so its frozen body runs in every step")
        return 0

    def _fill(self, table: _Table, blocks: np.ndarray) -> None:
        """Pass over the blocks that another process is computing, and wait for them at the end."""
        for waits in (False, True):
            for block in blocks[~table.is_known[blocks]].tolist():
                rows = np.arange(block * BLOCK, min((block + 1) * BLOCK, len(table.stored)))
                with suppress(Timeout):
                    table.values[rows] = self._block(table, rows, waits)
                    table.is_known[block] = True

    def _block(self, table: _Table, rows: np.ndarray, waits: bool) -> np.ndarray:
        if not table.file:
            return self._computed(table.stored, rows)
        path = Path(f"{table.file}.features", self._key, f"{rows[0]}.safetensors")
        with FileLock(path.with_suffix(".lock"), blocking=waits):
            with suppress(FileNotFoundError, DamagedError):
                return load_state(path)["features"]
            log.info(
                "Computing the frozen features of examples %s to %s of %s, which are kept",
                *(f"{number:,}" for number in (rows[0] + 1, rows[-1] + 1, len(table.stored))),
            )
            save_state(path, {"features": (values := self._computed(table.stored, rows))})
        return values

    @torch.no_grad()
    def _computed(self, stored: Examples, rows: np.ndarray) -> np.ndarray:
        order = np.arange(len(rows))
        if stored.offsets is not None:  # texts of one length need no padding
            order = np.argsort(stored.lengths()[rows], kind="stable")
        feed = functools.partial(super().inputs, stored)
        with self._autocast():
            parts = [self._model.features(*feed(b)) for b in schedule.chunks(rows[order], BATCH)]
        return torch.cat(parts).float().cpu().numpy()[np.argsort(order)]

    @functools.cached_property
    def _key(self) -> str:
        """Identify all that decides the features' bits."""
        model = self._model
        tensors = (*model.named_parameters(), *model.named_buffers())
        fixed = {name: tensor.cpu().numpy() for name, tensor in tensors if not tensor.requires_grad}
        with self._autocast():
            kind = self.device.type
            precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        how = (kind, precision, torch.get_num_threads(), torch.__version__)
        centring = self.pixels and self.pixels.center
        return checksum(fixed, repr((*how, centring, model.architecture, model.head_layers[0])))
