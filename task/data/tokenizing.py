"""A run's own copy of its tokenizer, which needs no hub."""

import json
from typing import Any

from task import hub

_CHAT = "chat"
"""A key that we add to a language model's tokenizer.json, for its template and special tokens."""
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
)
"""For a model that has no chat template."""


def describe_for_chat(tokenizer: Any) -> str:
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
    chat = {"chat_template": template, **tokenizer.special_tokens_map}
    return json.dumps(json.loads(backend.to_str()) | {_CHAT: chat}, ensure_ascii=False)


def open_tokenizer(description: str, **options: Any) -> Any:
    """Return a `transformers` tokenizer, from the text of a run's tokenizer.json."""
    import tokenizers

    stored = json.loads(description)
    options = stored.pop(_CHAT, {}) | options
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    return hub.library().PreTrainedTokenizerFast(tokenizer_object=backend, **options)
