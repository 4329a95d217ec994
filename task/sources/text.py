"""Tokenise texts with a Hugging Face tokenizer."""

import hashlib
from collections.abc import Sequence

import numpy as np

from conf.errors import BadInputError
from task.examples import Examples

# The tokenizer's own records are far larger than the ids, so only this many exist at once.
CHUNK = 2048


class TextEncoder:
    def __init__(self, name: str, max_tokens: int) -> None:
        import transformers  # slow to import, and not needed once the cache is filled

        transformers.logging.set_verbosity_error()
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._tokenizer = loaded.backend_tokenizer
        except Exception as error:  # the hub's client has no one base class for its failures
            raise BadInputError(
                f"cannot load the tokenizer {name} ({type(error).__name__}). Without the "
                "Hugging Face hub, put its tokenizer.json and tokenizer_config.json in a folder, "
                "and pass task.tokenizer=FOLDER"
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens)
        self.vocabulary: int = self._tokenizer.get_vocab_size()
        self.json: str = self._tokenizer.to_str()
        self.digest = hashlib.sha256(self.json.encode()).hexdigest()

    def encode(self, texts: Sequence[str], labels: Sequence[int]) -> Examples:
        tokens = [
            # A text that the tokenizer cleans away entirely still needs one token to average.
            np.array(encoding.ids or [0], dtype=np.int32)
            for start in range(0, len(texts), CHUNK)
            for encoding in self._tokenizer.encode_batch_fast(texts[start : start + CHUNK])
        ]
        offsets = np.cumsum([0, *map(len, tokens)])
        return Examples(np.concatenate(tokens), np.array(labels, dtype=np.int64), offsets)
