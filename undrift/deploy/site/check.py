"""`deploy check`: what a site's operator can learn before any run. Nothing of the data is sent."""

import datetime
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
from cryptography import x509

from client_app.guard.site_config import AUTHORITY, SiteConfig
from conf.errors import BadInputError, RunFailedError, UndriftError
from task.training.devices import pick_device
from undrift.deploy.site.link import Link, explain
from undrift.deploy.site.preview import preview


def check_site(folder: Path, settings: Sequence[str]) -> int:
    """Print a verdict on each thing that the site needs, and return the exit status."""
    own, status = SiteConfig.read(folder), 0
    sys.path.append(str(folder))  # where its node will look for own modules
    os.environ.setdefault("UNDRIFT_CACHE", str(folder / "cache"))
    checks: dict[str, Callable[[], str]] = {
        "policy": lambda: _policy(own),
        "device": lambda: _device(own),
        "certificate": lambda: _certificate(folder / AUTHORITY),
        "connection": lambda: _connection(folder, own.server),
        "data": lambda: preview(folder, own, settings),
    }
    for name, check in checks.items():
        try:
            verdict = f"ok: {check()}"
        except UndriftError as error:
            verdict, status = f"FAILED: {error.with_notes()}", max(status, error.exit_status)
        print(f"{name:12} {verdict}", flush=True)
    return status


def _policy(own: SiteConfig) -> str:
    given = own.policy.model_dump(exclude_defaults=True)
    rules = ", ".join(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in given.items())
    return rules or "only Undrift's code and default models; any column; no floor"


def _device(own: SiteConfig) -> str:
    return str(pick_device(own.device or "auto"))


def _certificate(path: Path) -> str:
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise BadInputError(f"{path} is missing, or is no certificate") from None
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.datetime.now(datetime.UTC) <= end:
        raise BadInputError(f"{path} is valid only from {start:%Y-%m-%d} to {end:%Y-%m-%d}")
    return f"valid until {end:%Y-%m-%d}"


def _connection(folder: Path, address: str) -> str:
    try:
        Link(folder, address).try_key()
    except (httpx.HTTPError, ValueError) as error:
        raise RunFailedError(f"{address}: {explain(error)}") from None
    return f"{address} has the right certificate, and accepts this site's key"
