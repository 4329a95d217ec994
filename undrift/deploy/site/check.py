"""`deploy check`: what a site's operator can learn before any run. Nothing of the data is sent."""

import datetime
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
from cryptography import x509

from client_app.site.site_config import AUTHORITY, PEERS, SiteConfig
from conf.errors import BadInputError, RunFailedError, UndriftError
from conf.validation import printable
from strategies.privacy.ledger import LEDGER, Ledger
from strategies.privacy.masking import FEWEST_MASKED
from task.devices import pick_device
from undrift.deploy.flower.fleet import FleetConnection, explain
from undrift.deploy.site.allow import identifying
from undrift.deploy.site.preview import preview

LEAST_SAFE = 3
"""From a sum over two people, each can tell the other's value."""


class _UnsafeError(Exception):
    """The site works, so this is no failure: its operator may have meant it."""


def check_site(folder: Path, settings: Sequence[str]) -> int:
    """Print a verdict on each thing that the site needs, and return the exit status."""
    own, status = SiteConfig.read(folder), 0
    sys.path.append(str(folder))  # where its node will look for own modules
    os.environ.setdefault("UNDRIFT_CACHE", str(folder / "cache"))
    checks: dict[str, Callable[[], str]] = {
        "policy": lambda: _policy(folder, own),
        "ledger": lambda: _ledger(folder, own),
        "disk": lambda: _disk(folder, own),
        "device": lambda: _device(own),
        "certificate": lambda: _certificate(folder / AUTHORITY),
        "connection": lambda: _connection(folder, own.server),
        "data": lambda: preview(folder, own, settings),
    }
    for name, check in checks.items():
        try:
            verdict = f"ok: {check()}"
        except _UnsafeError as error:
            verdict = f"UNSAFE: {error}"
        except UndriftError as error:
            verdict, status = f"FAILED: {error.with_notes()}", max(status, error.exit_status)
        print(f"{name:12} {verdict}", flush=True)
    return status


def _policy(folder: Path, own: SiteConfig) -> str:
    if own.policy.secure_aggregation and len([*(folder / PEERS).glob("*.pub")]) < FEWEST_MASKED:
        raise BadInputError(
            f"policy.secure_aggregation needs the public keys of {FEWEST_MASKED} or more sites "
            f"in {folder / PEERS}"
        )
    policy = own.policy
    if own.data and not (policy.labels or policy.tasks or policy.modules):
        command = shlex.join(["undrift", "deploy", "allow", str(folder), str(folder / own.data)])
        raise BadInputError(
            f"it offers no label, so every run is refused; list what it offers with `{command}`"
        )
    given = {"min_rows": policy.min_rows} | policy.model_dump(exclude_defaults=True)
    rules = ", ".join(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in given.items())
    dangers = [f"{title} looks like {kind}" for title, kind in identifying(folder, own).items()]
    if policy.min_rows < LEAST_SAFE and not policy.max_epsilon:
        dangers.append(f"with min_rows under {LEAST_SAFE}, one person's values can be read")
    if dangers:
        raise _UnsafeError(f"{printable('; '.join(dangers))}. It has {rules}")
    return rules


def _ledger(folder: Path, own: SiteConfig) -> str:
    policy = own.policy
    ledger = Ledger(folder / LEDGER, policy.max_epsilon, policy.delta)
    runs = len({entry.run for entry in ledger.entries()})
    budget = f" of {policy.max_epsilon:g}" if policy.max_epsilon else ""
    return (
        f"epsilon {ledger.epsilon():.4g}{budget} spent at delta {policy.delta:g}, "
        f"in {runs} record-level run{'s' * (runs != 1)}"
    )


def _disk(folder: Path, own: SiteConfig) -> str:
    state = Path(str(own.node_config(folder)["state"]))
    nearest = next(path for path in (state, *state.parents) if path.exists())
    for path in (folder, nearest):
        if not (path.is_dir() and os.access(path, os.W_OK)):
            raise BadInputError(f"this user cannot write in {path}")
    return f"{shutil.disk_usage(nearest).free / 1e9:,.1f} GB free for {state}"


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
        FleetConnection(folder, address).try_key()
    except (httpx.HTTPError, ValueError) as error:
        raise RunFailedError(f"{address}: {explain(error)}") from None
    return f"{address} has the right certificate, and accepts this site's key"
