"""Decide whether a client's steps can be replayed as CUDA graphs, and give it a replica."""

import logging

import torch

from task.models.hooks import has_hooks
from task.training.fast.graphs import Attributes
from task.training.fast.replica import PAUSE, Replica
from task.training.passes import Passes
from task.training.request import Request, Trained

log = logging.getLogger("undrift")

MAX_WEIGHTS = 50_000_000
"""A larger model keeps a GPU busy as it is, and its copies would take much memory."""
FREE_SHARE = 0.5
"""Of the GPU's memory, what must be free for one more replica."""


class Replicas:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._size = sum(weight.numel() for weight in passes.layout.model.parameters())
        self._has_rnn_dropout = any(
            isinstance(owner, torch.nn.RNNBase) and owner.dropout for owner in passes.owners()
        )
        self._idle, self._busy = list[Replica](), 0
        self._attributes = Attributes(passes.owners())
        self._failure: str | None = None
        self._noted: set[str] = set()

    def train(self, request: Request, has_later_hooks: bool) -> Trained | None:
        """Return None, having done nothing, if the client must take ordinary steps."""
        if self._falls_back(request):
            return None
        while self._busy and not self._idle and not self._has_room():
            PAUSE.get()()
        if (now := Attributes(self._passes.owners())) != self._attributes:
            self._attributes, self._idle = now, []  # copies of the model as it no longer is
        idle = self._idle
        try:
            replica = idle.pop() if idle else Replica(self._passes)
        except (RuntimeError, TypeError) as error:
            self._failure = f"the model cannot be copied ({str(error).splitlines()[0]})"
            return self.train(request, has_later_hooks)
        self._busy += 1
        try:
            trained = replica.train(request)
        finally:
            self._busy -= 1
        if has_later_hooks:  # which find the model as ordinary steps would leave it
            self._passes.layout.copy_from(replica.layout)
            self._passes.layout.model.train()
        idle.append(replica)
        self._failure = self._failure or replica.fallback_reason
        if self._failure:
            idle.clear()
            self._falls_back(request)
        return trained

    def _falls_back(self, request: Request) -> bool:
        passes, examples = self._passes, request.examples
        reasons = {
            "the strategy has a loss of its own": request.loss,
            "the model has PyTorch hooks": has_hooks(passes.layout.model),
            f"the model has over {MAX_WEIGHTS:,} weights": self._size > MAX_WEIGHTS,
            "only the head is trained, on stored features": passes.has_features,
            "precision=fp16 checks each step for overflow": passes.precision == "fp16",
            "cuDNN keeps one state for every RNN's dropout": self._has_rnn_dropout,
            "the model takes texts of any length": (
                examples.offsets is not None and not passes.can_pad
            ),
        }
        reason = next((reason for reason, holds in reasons.items() if holds), self._failure)
        if reason and reason not in self._noted:
            self._noted.add(reason)
            log.warning("engine=batched does without CUDA graphs, since %s", reason)
        return bool(reason)

    def _has_room(self) -> bool:
        if self._passes.device.type != "cuda":
            return True
        free, total = torch.cuda.mem_get_info(self._passes.device)
        return free > FREE_SHARE * total
