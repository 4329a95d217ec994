"""A pretrained image model, which reads pictures at its own size and normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from task.models.pretrained.base import Pretrained
from task.models.pretrained.loading import Source


class ImageClassifier(Pretrained):
    mean: Tensor
    std: Tensor
    resizing: Tensor | None

    def __init__(self, source: Source, outputs: int, size: int, is_centred: bool) -> None:
        super().__init__()
        self.network = source.network("AutoModelForImageClassification", num_labels=outputs)
        self.is_centred = is_centred
        self.configure_training(source, **({} if source.origin else _preprocessing(source)))
        for name in ("mean", "std"):
            values = torch.tensor(getattr(self.origin, name)).view(-1, 1, 1)
            self.register_buffer(name, 255 * values, persistent=False)
        self.size = source.settings.image_size or self.origin.image_size
        self.register_buffer("resizing", _resizing(size, self.size), persistent=False)
        if self.size != self.origin.image_size:
            try:
                with torch.no_grad():
                    self.eval()(torch.zeros(1, 3, size, size))
            except (ValueError, RuntimeError):
                raise BadInputError(
                    f"{source.name} cannot read model.image_size={self.size}; its own size is "
                    f"{self.origin.image_size}"
                ) from None

    def forward(self, images: Tensor) -> Tensor:
        levels = (images + 1) * 127.5 if self.is_centred else images * 255
        if self.resizing is not None:
            # As Pillow does it, so that an exported model's image processor agrees.
            with torch.autocast(images.device.type, enabled=False):
                levels = (levels @ self.resizing).round().clamp(0, 255)
                levels = (self.resizing.T @ levels).round().clamp(0, 255)
        return self.network(pixel_values=(levels - self.mean) / self.std).logits


def _preprocessing(source: Source) -> dict[str, Any]:
    processor = source.image_processor().to_dict()
    sizes = processor["crop_size" if processor.get("do_center_crop") else "size"]
    is_normalised = processor.get("do_normalize")
    return {
        "image_size": sizes.get("height") or sizes["shortest_edge"],
        "mean": [*map(float, processor["image_mean"])] if is_normalised else [0.0] * 3,
        "std": [*map(float, processor["image_std"])] if is_normalised else [1.0] * 3,
    }


def _resizing(before: int, after: int) -> Tensor | None:
    """Return bicubic resizing as a matrix, which ONNX can hold too."""
    if before == after:
        return None
    rows = torch.eye(before)[None, None]
    return nn.functional.interpolate(rows, (before, after), mode="bicubic", antialias=True)[0, 0]
