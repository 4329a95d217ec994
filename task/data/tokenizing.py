"""A run's own copy of its tokenizer, which needs no hub."""

import datetime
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
TODAY = datetime.datetime(2025, 1, 1)
"""For a template that prints the date. The real one would give other tokens every day."""
_DATE_CODES = [*"aAbBdeFHIjmMpSTyY", "-d", "-m"]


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
    if "strftime_now" in options.get("chat_template", ""):
        options["chat_template"] = _stopped_clock() + options["chat_template"]
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    return hub.library().PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _stopped_clock() -> str:
    """`transformers` passes a template no functions of ours, so this macro hides its own."""
    filters = "".join(f"|replace('%{code}', '{TODAY:%{code}}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
