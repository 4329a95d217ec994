"""Keep a large table's columns in a mapped file."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from task import mapped

CHUNKS_AT_ONCE = 8


def columns_of(batches: Iterable[Any], width: int) -> Iterator[Any]:
    """Yield each column of these record batches as one array."""
    if not (kept := spilled_batches(batches)):
        return iter([pa.array([], pa.large_string())] * width)
    return (_joined([batch.column(place) for batch in kept]) for place in range(width))


def _joined(chunks: list[Any]) -> Any:
    """Reading a chunk also maps its neighbours, so a few at a time are copied out."""
    if len(chunks) <= CHUNKS_AT_ONCE:
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    copies = []
    for start in range(0, len(chunks), CHUNKS_AT_ONCE):
        copies.append(pa.concat_arrays(chunks[start : start + CHUNKS_AT_ONCE]))
        mapped.release()
    return pa.concat_arrays(copies)


def spilled(columns: Iterable[Any]) -> list[Any]:
    """Return these arrays, which may be made one at a time."""
    batches = (pa.record_batch([whole(column)], [""]) for column in columns)
    return [batch.column(0) for batch in spilled_batches(batches)]


def whole(column: Any) -> Any:
    return _joined(column.chunks) if isinstance(column, pa.ChunkedArray) else column


def spilled_batches(batches: Iterable[Any]) -> list[Any]:
    batches, is_large = mapped.peeked(batches, lambda batch: batch.nbytes)
    if not is_large:
        return list(batches)
    ends = [0]

    def serialised(batch: Any) -> Any:
        sink = io.BytesIO()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write(batch)
        ends.append(ends[-1] + sink.tell())
        pa.default_memory_pool().release_unused()
        return sink.getbuffer()

    content, found = pa.py_buffer(mapped.written(map(serialised, batches))), []
    for start, end in itertools.pairwise(ends):
        found.append(pa.ipc.open_stream(content[start:end]).read_next_batch())
        mapped.release()
    pa.default_memory_pool().release_unused()
    return found
