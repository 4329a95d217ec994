"""What a site asks of a step of secure aggregation, which Flower's mod takes on trust.

The server passes each site's masking keys to the others, and could put its own in their place.
So a site signs them with its node key. The signature follows the PEM text of one key, where
Flower's server and a stock node overlook it.
"""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key
from flwr.app import RecordDict

from client_app.site.site_config import NODE_KEY, PEERS
from conf.errors import BadInputError
from strategies.privacy.masking import FEWEST_MASKED
from strategies.transport.flower import (
    RECORD_KEY_CONFIGS,
    Key,
    Stage,
    public_key_to_bytes,
    sign_message,
    verify_signature,
)

_MARK = b"undrift-signature "


@dataclass(frozen=True)
class MaskingStep:
    """Has no `stage` for a message that is not part of secure aggregation."""

    stage: str | None
    given: dict[str, Any]
    node_id: int
    run_id: str

    @classmethod
    def of(cls, content: RecordDict, node_id: int, run_id: str) -> "MaskingStep":
        given = dict(content.config_records.get(RECORD_KEY_CONFIGS, {}))
        return cls(str(given.pop(Key.STAGE)) if given else None, given, node_id, run_id)

    def weaknesses(self) -> Iterator[str]:
        if self.stage == Stage.SETUP:
            shares, threshold = self.given[Key.SHARE_NUMBER], self.given[Key.THRESHOLD]
            if shares < FEWEST_MASKED or 2 * threshold <= shares:
                yield f"a mask must be shared by {FEWEST_MASKED} or more, and need most of them"
        is_collecting = self.stage == Stage.COLLECT_MASKED_VECTORS
        if is_collecting and len({self.node_id, *self.given[Key.SOURCE_LIST]}) < FEWEST_MASKED:
            yield f"a sum must be of {FEWEST_MASKED} or more sites"
        if self.stage == Stage.UNMASK:
            active, dead = self.given[Key.ACTIVE_NODE_ID_LIST], self.given[Key.DEAD_NODE_ID_LIST]
            if len({*active, *dead}) < len(active) + len(dead) or self.node_id not in active:
                yield "the server asks for both secrets of one site, which would unmask it"
            if len(active) < FEWEST_MASKED:
                yield f"a sum must be of {FEWEST_MASKED} or more sites"

    def unknown_peers(self, folder: Path) -> Iterator[str]:
        if self.stage != Stage.SHARE_KEYS:
            return
        peers = {_tag(key): key for key in map(_public_key, (folder / PEERS).glob("*.pub"))}
        peers.pop(_tag(read_node_key(folder).public_key()), None)
        for node, (first, signed) in self.given.items():
            second, _, trailer = signed.partition(_MARK)
            tag, _, signature = trailer.partition(b" ")
            peer, text = peers.pop(tag, None), self._text(first, second)
            if node != str(self.node_id) and not (
                peer and verify_signature(peer, text, base64.b64decode(signature))
            ):
                yield f"a site's masking keys are not signed by a key of its own in {PEERS}/"

    def unsigned(self, content: RecordDict) -> None:
        """Take the signatures off the keys, since Flower's mod compares its own with them."""
        if self.stage == Stage.SHARE_KEYS:
            for node, (first, signed) in self.given.items():
                content.config_records[RECORD_KEY_CONFIGS][node] = [
                    first,
                    signed.partition(_MARK)[0],
                ]

    def sign(self, reply: RecordDict, folder: Path) -> None:
        if self.stage == Stage.SETUP and RECORD_KEY_CONFIGS in reply:
            keys: Any = reply[RECORD_KEY_CONFIGS]
            own = read_node_key(folder)
            signature = sign_message(
                own, self._text(keys[Key.PUBLIC_KEY_1], keys[Key.PUBLIC_KEY_2])
            )
            trailer = _tag(own.public_key()) + b" " + base64.b64encode(signature)
            keys[Key.PUBLIC_KEY_2] += _MARK + trailer

    def _text(self, first: bytes, second: bytes) -> bytes:
        return _MARK + f"{self.run_id} {len(first)} ".encode() + first + second


def read_node_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    path = folder / NODE_KEY
    try:
        key = load_ssh_private_key(path.read_bytes(), None)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise BadInputError(
            f"{path} is not an ECDSA private key in OpenSSH's form, with no password"
        )
    return key


def _public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = load_ssh_public_key(path.read_text(encoding="utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise BadInputError(f"{path} is not an ECDSA public key")
    return key


def _tag(key: ec.EllipticCurvePublicKey) -> bytes:
    return hashlib.sha256(public_key_to_bytes(key)).hexdigest().encode()
