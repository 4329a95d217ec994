"""Give the `flwr` command the control port's token, which it sends as if it had logged in."""

from pathlib import Path

from flwr.cli import constant
from flwr.common.constant import AuthnType
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore


def write_login(flower_home: Path, address: str, token: str) -> None:
    """Flower makes the file readable by its owner alone."""
    store = FileCredentialStore(flower_home / "credentials.yaml")
    store.set(constant.AUTHN_TYPE_STORE_KEY % address, AuthnType.OIDC.encode())
    store.set(constant.ACCESS_TOKEN_STORE_KEY % address, token.encode())
    store.set(constant.REFRESH_TOKEN_STORE_KEY % address, b"none")
