"""`model=transformer`: a Hugging Face model, trained whole, in its head only, or with LoRA."""

from conf import schema
from task.data.signature import Signature
from task.models.pretrained.base import Pretrained
from task.models.pretrained.images import ImageClassifier
from task.models.pretrained.language import LanguageModel
from task.models.pretrained.loading import Source
from task.models.pretrained.text import TransformerClassifier


def build_pretrained(
    settings: schema.TrainingSettings, signature: Signature, outputs: int, architecture: str | None
) -> Pretrained:
    """Load the pretrained weights, or with a stored `architecture`, only build their shapes."""
    source = Source(settings, signature.origin, architecture)
    if isinstance(settings.task, schema.Pictures):
        return ImageClassifier(source, outputs, signature.shape[-1], settings.task.center)
    if isinstance(settings.task, schema.Generate):
        if outputs == 1:
            return LanguageModel(source, signature.width, settings.task.max_tokens)
        source = Source(settings, None, None)  # a strategy's gate, which is another network
    return TransformerClassifier(source, outputs, signature.width)
