"""What the server's commands and a site's node share of talking to a SuperLink."""

import contextlib
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import httpx
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor

from conf.errors import BadInputError

HEARTBEAT_PERIOD = 5.0
CLAIM_RUN = "/undrift/take-run"

Client = TypeVar("Client", bound=ProtobufClient)


def connect(
    kind: type[Client],
    address: str,
    authority: Path,
    interceptors: Sequence[ProtobufClientInterceptor] = (),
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
    client._client = httpx.Client(verify=trust, timeout=60, trust_env=not is_near)
    return client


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
