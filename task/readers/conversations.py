"""`task=generate`: plain texts, prompts with responses, or chats, as tokens.

A token that is only read, and not learnt, is stored as its complement, which is negative.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from conf import schema
from conf.errors import BadInputError
from conf.validation import counted
from task.data.examples import Corpus, Examples, unlabelled
from task.data.nested import parsed
from task.data.signature import Signature, key
from task.data.tokenizing import describe_for_chat, open_tokenizer
from task.readers.locations import Sources, format_of
from task.readers.tables.decoding import read_utf8
from task.readers.tables.labels import labelled
from task.readers.tables.sheet import Reading, Sheet, as_text, make_sheet, no_column
from task.readers.tables.sheets import every, read_sheet, read_sheets
from task.readers.text import load_tokenizer

Chat = list[dict[str, str]]

_MARK = "4711802593660274"
"""Stands in for an answer. No filter of a template alters digits."""
_DROPPED = "The model's chat template leaves out earlier answers, so those are not learnt"


def read_conversations(
    task: schema.Generate,
    sources: Sources,
    settings: schema.DataSettings,
    description: str | None = None,
) -> Corpus:
    sheets = {
        split: [open_texts(task, path) for path in paths] for split, paths in sources.files.items()
    } or read_sheets(sources, Reading.of(task, []))
    if description is None:
        loaded = load_tokenizer(task.tokenizer, settings.revision)
        if not loaded.eos_token:
            raise BadInputError(
                f"{task.tokenizer} has no end-of-text token; task=generate needs a causal language "
                "model, such as GPT-2, Llama or Qwen"
            )
        description = describe_for_chat(loaded)
    tokenizer = open_tokenizer(description)
    rows = {id(sheet): _training_rows(task, sheet, tokenizer) for sheet in every(sheets)}
    inputs = {
        s: _packed([row for sheet in own for row in rows[id(sheet)]]) for s, own in sheets.items()
    }
    counts = [np.array([(row >= 0).sum() for row in own], np.float64) for own in rows.values()]
    digest = hashlib.sha256(description.encode()).hexdigest()
    signature = Signature(classes=[], shape=[len(tokenizer)], encoding=digest)
    corpus = labelled(inputs, sheets, signature, settings, ["tokens"], {"tokens": counts})
    return replace(corpus, tokenizer=description)


def open_texts(task: schema.Generate, source: Any, is_new: bool = False) -> Sheet:
    """A .txt file has a text on each line, unless the settings name its columns."""
    named = [*(task.text or task.prompt or ()), *filter(None, [task.messages])]
    reading = Reading.of(task, [title for title in named if "." not in title][:1], is_new=is_new)
    has_columns = task.columns or (named and not is_new)
    if not isinstance(source, Path) or format_of(source) != ".txt" or has_columns:
        return read_sheet(source, reading)
    content, notes = read_utf8(source, task.encoding)
    lines = [line.decode().strip() for line in bytes(content).splitlines()]
    filled = np.flatnonzero([*map(bool, lines)])
    title = named[0] if named else "prompt" if is_new else "text"
    sheet = make_sheet(source, [title], [pa.array(lines).take(filled)], filled + 1, reading)
    sheet.notes.extend(notes)
    return sheet


def read_prompts(task: schema.Generate, sheet: Sheet, description: str) -> Examples:
    tokenizer, rows = open_tokenizer(description), []
    for place, given in enumerate(_contents(task, sheet)):
        if isinstance(given, str):
            rows.append(tokenizer(given).input_ids or [tokenizer.eos_token_id])
        else:
            asked = given[:-1] if given[-1]["role"] == "assistant" else given
            text = _rendered(tokenizer, asked, sheet, place, is_open=True)
            rows.append(tokenizer(text, add_special_tokens=False).input_ids)
    if long := sum(len(row) >= task.max_tokens for row in rows):
        sheet.notes.append(f"The start of {counted(long, 'prompt')} is cut, for task.max_tokens")
    return _packed([~np.array(row[1 - task.max_tokens :], np.int32) for row in rows])


def _packed(rows: Sequence[np.ndarray]) -> Examples:
    return unlabelled(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


def _training_rows(task: schema.Generate, sheet: Sheet, tokenizer: Any) -> list[np.ndarray]:
    rows = []
    for place, given in enumerate(_contents(task, sheet)):
        if isinstance(given, str):
            tokens = np.array([*tokenizer(given).input_ids, tokenizer.eos_token_id], np.int32)
            is_learnt = np.ones(len(tokens), bool)
        else:
            tokens, is_learnt = _chat_tokens(tokenizer, given, sheet, place)
        is_learnt[0] = False  # nothing comes before it
        rows.append(np.where(is_learnt, tokens, ~tokens))
    cut, limit = [row[: task.max_tokens] for row in rows], f"task.max_tokens={task.max_tokens}"
    if (idle := sum((row < 0).all() for row in cut)) == len(rows):
        raise BadInputError(f"{sheet.source} has no response that begins within {limit}")
    if long := sum(len(row) > task.max_tokens for row in rows):
        lost = f", which leaves {idle:,} with nothing to learn" if idle else ""
        sheet.notes.append(f"{limit} cuts {counted(long, 'row')} short{lost}")
    return cut


def _chat_tokens(
    tokenizer: Any, chat: Chat, sheet: Sheet, place: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens, and which of them the assistant writes, with its end of turn."""
    turns = [n for n, message in enumerate(chat) if message["role"] == "assistant" and n]
    if not turns:
        raise sheet.fault(place, "no message is the assistant's answer to another")
    text = _rendered(tokenizer, chat[: turns[-1] + 1], sheet, place)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(encoded.offset_mapping).T
    is_learnt = np.zeros(len(starts), bool)
    for turn in turns:
        if text.startswith(through := _rendered(tokenizer, chat[: turn + 1], sheet, place)):
            before = _rendered(tokenizer, chat[:turn], sheet, place, is_open=True)
            is_learnt |= (ends > _shared(before, text)) & (starts < len(through.rstrip()))
        elif span := _earlier_answer(tokenizer, chat[: turns[-1] + 1], turn, text, sheet, place):
            start, written, closed = span
            whole = ends[ends <= closed].max(initial=0)  # the next role may begin like an ending
            is_learnt |= (ends > start) & (starts < max(written, len(text[:whole].rstrip())))
        elif _DROPPED not in sheet.notes:
            sheet.notes.append(_DROPPED)
    return np.array(encoded.input_ids, np.int32), is_learnt


def _earlier_answer(
    tokenizer: Any, chat: Chat, turn: int, text: str, sheet: Sheet, place: int
) -> tuple[int, int, int] | None:
    """Find an answer that the template writes otherwise when it is not the last.

    Return where in `text` it starts, where it ends, and where its end of turn does.
    """
    marked = [*chat[:turn], chat[turn] | {"content": _MARK}, *chat[turn + 1 :]]
    before, is_kept, after = _rendered(tokenizer, marked, sheet, place).partition(_MARK)
    if not is_kept:
        return None
    ending = _rendered(tokenizer, marked[: turn + 1], sheet, place).partition(_MARK)[2]
    end = len(text) - _shared(after[::-1], text[::-1])
    return _shared(before, text), end, end + _shared(ending, text[end:])


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _rendered(tokenizer: Any, chat: Chat, sheet: Sheet, place: int, is_open: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=is_open)
    except (jinja2.TemplateError, ValueError, IndexError) as error:
        raise sheet.fault(place, f"the model's chat template refuses it: {error}") from None


def _contents(task: schema.Generate, sheet: Sheet) -> Sequence[str | Chat]:
    if not (task.text or task.prompt or task.messages):
        task = _with_usual_columns(task, sheet)
    if task.text:
        return _joined(sheet, task.text)
    if task.messages:
        cells = _values(sheet, task.messages)
        return [_chat(cell, sheet, place, task.messages) for place, cell in enumerate(cells)]
    chats = [[{"role": "user", "content": text}] for text in _joined(sheet, task.prompt or ())]
    if not sheet.reading.is_new:
        responses = _joined(sheet, [task.response or "response"])
        for chat, text in zip(chats, responses, strict=True):
            chat.append({"role": "assistant", "content": text})
    return chats


def _with_usual_columns(task: schema.Generate, sheet: Sheet) -> schema.Generate:
    found: dict[str, Any] = {}
    responses = [title for title in ("response", "completion") if title in sheet.columns]
    if "messages" in sheet.columns:
        found = {"messages": "messages"}
    elif "prompt" in sheet.columns and (responses or sheet.reading.is_new):
        found = {"prompt": ["prompt"], "response": next(iter(responses), None)}
    elif "text" in sheet.columns:
        found = {"text": ["text"]}
    else:
        advice = ". Name yours with task.messages, task.prompt and task.response, or task.text"
        raise no_column(
            sheet.source, "messages', 'prompt' and 'response', or 'text", sheet.columns, advice
        )
    if len(sheet.columns.keys() & {"messages", "prompt", "text"}) > 1:
        sheet.notes.append(f"Reading the column '{next(iter(found))}', as no setting names one")
    return task.model_copy(update=found)


def _joined(sheet: Sheet, titles: Sequence[str]) -> list[str]:
    """Join the columns as paragraphs. Rows to predict may lack all but the first."""
    columns: list[list[Any]] = []
    for title in titles:
        if columns and sheet.reading.is_new and _column_of(sheet, title) not in sheet.columns:
            sheet.notes.append(f"The file has no column '{title}', so it is empty in every row")
            continue
        columns.append(values := _values(sheet, title))
        for place in (n for n, value in enumerate(values) if isinstance(value, list | dict)):
            raise sheet.fault(place, f"'{title}' holds a list or an object, not text")
    texts = ["\n\n".join(filter(None, map(as_text, cells))) for cells in zip(*columns, strict=True)]
    if "" in texts:
        raise sheet.fault(texts.index(""), f"column '{titles[0]}' is empty")
    return [text.replace("\r\n", "\n") for text in texts]


def _column_of(sheet: Sheet, title: str) -> str:
    return key(title if key(title) in sheet.columns else title.partition(".")[0])


def _values(sheet: Sheet, title: str) -> list[Any]:
    """`title` may go on into a cell, as `instances.0.output` does."""
    name = _column_of(sheet, title)
    is_nested = pa.types.is_nested(sheet.column(name).type)
    values = (sheet.column(name) if is_nested else sheet.texts(name)).to_pylist()
    for step in title.split(".")[1:] if name != key(title) else ():
        for place, value in enumerate(values):
            value = parsed(value) if isinstance(value, str) else value
            try:
                values[place] = value[int(step) if isinstance(value, list) else step]
            except (LookupError, TypeError, ValueError):
                raise sheet.fault(place, f"there is no '{title}'") from None
    return values


def _chat(cell: Any, sheet: Sheet, place: int, title: str) -> Chat:
    chat = parsed(cell) if isinstance(cell, str) else cell
    for message in chat if isinstance(chat, list) and chat else [None]:
        if not isinstance(message, dict) or not all(
            isinstance(message.get(part), str) for part in ("role", "content")
        ):
            raise sheet.fault(place, f"'{title}' must list messages, each a role and its content")
    return [{"role": key(message["role"]), "content": message["content"]} for message in chat]
