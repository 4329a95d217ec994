"""What the server's commands and a site's node share of talking to a SuperLink."""

import contextlib
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from conf.errors import BadInputError

HEARTBEAT_PERIOD = 5.0
SILENCE_SECONDS, SLICE_BYTES = 60.0, 2**16
"""A connection is given up when it has carried nothing, or not one slice, for so long."""
CLAIM_RUN = "/undrift/claim-run"

Client = TypeVar("Client", bound=ProtobufClient)


def connect(
    kind: type[Client],
    address: str,
    authority: Path,
    interceptors: Sequence[ProtobufClientInterceptor] = (),
    headers: Mapping[str, str] | None = None,
) -> Client:
    """Return one of Flower's clients, which trusts only `authority` and retries nothing."""
    try:
        trust = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise BadInputError(f"cannot read the certificate {authority}: {error.strerror}") from None
    client = kind(f"https://{address}", interceptors=interceptors, verify=trust)
    client.close()
    # Flower's own follows redirects, by which a server could aim a site at its inner network.
    is_near = address.startswith(("127.0.0.1:", "localhost:"))
    client._client = httpx.Client(
        verify=trust,
        timeout=SILENCE_SECONDS,
        trust_env=not is_near,
        headers=headers,
        event_hooks={"request": [_send_in_slices]},
    )
    return client


def _send_in_slices(request: httpx.Request) -> None:
    """httpx gives each write its own timeout, and would write the whole body at once."""
    if len(request.content) > SLICE_BYTES:
        request.stream = _Slices(request.content)


class _Slices(httpx.SyncByteStream):
    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._body), SLICE_BYTES):
            yield self._body[start : start + SLICE_BYTES]


@contextlib.contextmanager
def heartbeats(beat: Callable[[], object]) -> Iterator[None]:
    """Send heartbeats during the block. It is the block's own calls that notice a fault."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(HEARTBEAT_PERIOD):
            with contextlib.suppress(Exception):
                beat()

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
