"""A federation's certificates, node keys and control token."""

import contextlib
import datetime
import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from conf.errors import BadInputError
from task.files import write_atomically

VALIDITY = datetime.timedelta(days=3650)
CLOCK_SLACK = datetime.timedelta(days=1)
PRIVATE = 0o600
MAX_KEY_BYTES = 16_384
TOKEN, TOKEN_DIGEST = "control.token", "control.sha256"
"""The server reads only the digest, so it may run as another user than its operator."""


def write_certificates(ca_folder: Path, server_folder: Path, hosts: Sequence[str]) -> None:
    """Write a new CA, and a certificate from it for a server that is reached as any of `hosts`."""
    ca_key, server_key = _new_key(), _new_key()
    signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    ca = _certificate("Undrift CA", ca_key, ca_key).add_extension(signing, critical=True)
    server = (
        _certificate("Undrift SuperLink", server_key, ca_key)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    for path, builder in ((server_folder / "ca.crt", ca), (server_folder / "server.pem", server)):
        write_atomically(path, builder.sign(ca_key, hashes.SHA384()).public_bytes(Encoding.PEM))
    _write_key(ca_folder / "ca.key", ca_key, PrivateFormat.PKCS8)
    _write_key(server_folder / "server.key", server_key, PrivateFormat.PKCS8)


def write_node_key(path: Path) -> ec.EllipticCurvePublicKey:
    key = _new_key()
    _write_key(path, key, PrivateFormat.OpenSSH)
    return key.public_key()


def discard_key(path: Path, public: ec.EllipticCurvePublicKey) -> None:
    """Delete the private key in `path`, but only if it is that of `public`."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        if load_ssh_private_key(path.read_bytes(), None).public_key() == public:
            path.unlink()


def write_public_key(path: Path, key: ec.EllipticCurvePublicKey) -> None:
    write_atomically(path, key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        with path.open(encoding="utf-8-sig") as file:
            key = load_ssh_public_key(file.read(MAX_KEY_BYTES).strip().encode())
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise BadInputError(
            f"{path} is not an ECDSA public key; use the node.key.pub that comes from "
            "ssh-keygen -t ecdsa -b 384 -N '' -f node.key"
        )
    return key


def write_token(folder: Path) -> str:
    token = secrets.token_hex(32)
    write_atomically(folder / TOKEN, token, PRIVATE)
    write_atomically(folder / TOKEN_DIGEST, _digest(token))
    (folder / TOKEN_DIGEST).chmod(0o644)  # whatever the operator's umask
    return token


def read_token(folder: Path) -> str | None:
    """Return None unless the token is valid, and has been kept from other accounts."""
    with contextlib.suppress(OSError, UnicodeError):
        token, mode = (folder / TOKEN).read_text("ascii"), (folder / TOKEN).stat().st_mode
        if not mode & 0o077 and is_token(folder, token):
            return token
    return None


def is_token(folder: Path, given: str) -> bool:
    with contextlib.suppress(OSError):
        return secrets.compare_digest(_digest(given), (folder / TOKEN_DIGEST).read_bytes())
    return False


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).hexdigest().encode()


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey, layout: PrivateFormat) -> None:
    write_atomically(path, key.private_bytes(Encoding.PEM, layout, NoEncryption()), PRIVATE)


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Undrift CA")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SLACK)
        .not_valid_after(now + VALIDITY)
        .add_extension(x509.BasicConstraints(ca=key is ca_key, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(authority, critical=False)
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
