"""Load a pretrained network as the run found it, and refuse one that has changed since."""

import hashlib
import json
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from conf import schema
from conf.errors import BadInputError
from task import hub
from task.data.signature import Origin

_OFFLINE = (
    "put its config.json, model.safetensors, tokenizer or preprocessor files and any 1_Pooling "
    "in a folder, and pass model.pretrained=FOLDER"
)
_OPTIONAL = ("pooler", "mask_token")
"""Parts of a body that many checkpoints lack."""


class Source:
    """Where a network comes from: `model.pretrained`, or a finished run's `architecture`."""

    def __init__(
        self, run: schema.TrainingSettings, origin: Origin | None, architecture: str | None
    ) -> None:
        assert isinstance(run.model, schema.Transformer)
        self.run, self.settings, self.name = run, run.model, run.model.pretrained
        self.origin, self._architecture, self._commit = origin, architecture, None
        self._loaded: dict[str, Tensor] = {}
        self.has_new_head = False
        """Whether the files lacked some of the weights outside the body."""
        if not architecture:
            with self.explained():
                pinned = origin and origin.revision
                self._commit = hub.find_commit(self.name, pinned or self.settings.revision)

    def explained(self) -> AbstractContextManager[None]:
        return hub.explained("the model", self.name, _OFFLINE)

    def read_json(self, file: str, offline: str) -> dict[str, Any]:
        with hub.explained(f"{file} of", self.name, offline):
            return hub.read_json(self.name, self._commit, file)

    def image_processor(self) -> Any:
        with self.explained():
            return hub.library().AutoImageProcessor.from_pretrained(
                self.name, revision=self._commit, trust_remote_code=False
            )

    def network(self, kind: str, dtype: torch.dtype = torch.float32, **config: Any) -> Any:
        """`kind` names one of the Auto classes."""
        transformers, run = hub.library(), self.run
        loader = getattr(transformers, kind)
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
        if run.precision != "fp32" and not torch.cuda.is_available():
            options["attn_implementation"] = "eager"  # a CPU's fused backward is slow in 16 bits
        if self._architecture:
            stored = transformers.AutoConfig.for_model(**json.loads(self._architecture))
            return loader.from_config(stored, **options)
        options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
        with self.explained():
            network, report = loader.from_pretrained(
                self.name, revision=self._commit, use_safetensors=True, **options, **config
            )
        drawn = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        fresh = {weight for name, weight in network.named_parameters() if name in drawn}
        self.has_new_head = bool(fresh - {*network.base_model.parameters()})
        for name, weight in network.base_model.named_parameters():
            if weight not in fresh:
                self._loaded[name] = weight
            elif not any(part in name for part in _OPTIONAL):
                raise BadInputError(
                    f"the weights of {self.name} do not fit its config.json: {name} is missing, "
                    "or has another shape"
                )
        self._loaded |= dict(network.base_model.named_buffers())
        return network

    def pinned(self, model: nn.Module, **facts: Any) -> Origin:
        """Return what a run records of `model`, once it is settled which weights train."""
        if self._architecture or (self.origin and not self.origin.digest):
            return self.origin or Origin(**facts)
        digest = hashlib.sha256()
        frozen = {weight.data_ptr() for weight in model.parameters() if not weight.requires_grad}
        for name, weight in sorted(self._loaded.items()):
            if weight.data_ptr() in frozen:
                digest.update(name.encode())
                digest.update(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
        if self.origin and self.origin.digest != digest.hexdigest():
            revision = f" (revision {self.origin.revision})" if self.origin.revision else ""
            raise BadInputError(
                f"the frozen weights of {self.name} differ from those that the run began with"
                + revision
            )
        return self.origin or Origin(revision=self._commit, digest=digest.hexdigest(), **facts)
