"""A site's long-lived node. It opens no port, and runs only the code that is installed here."""

import logging
import time
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from client_app.site.handler import Site
from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError
from undrift.deploy.flower.fleet import EXPIRED, FleetConnection, explain

log = logging.getLogger("undrift")

RETRY_SECONDS, REST_SECONDS = 2.0, 60.0
BUSY_SECONDS, IDLE_SECONDS = 0.05, 3.0
"""The least and the most between two pulls. It grows with the time since the last message."""


def run_node(folder: Path, address: str | None) -> None:
    """Serve until a signal, and connect again after any fault."""
    address = address or SiteConfig.read(folder).server
    site, connection, told = Site(folder), FleetConnection(folder, address), ""
    try:
        lock = FileLock(folder / ".node.lock", blocking=False).acquire()
    except Timeout:
        raise BadInputError(f"a node is already running in {folder}") from None
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    with lock:
        while True:
            try:
                with connection.active():
                    log.info("%s is connected to %s", site.name, address)
                    told = ""
                    _serve(site, connection)
            except BadInputError:
                raise
            except Exception as error:  # whatever the server sends, the node stays up
                if (problem := explain(error)) != told:
                    log.warning("%s: %s. Trying again", address, told := problem)
                time.sleep(RETRY_SECONDS)


def _serve(site: Site, connection: FleetConnection) -> None:
    heard = time.monotonic()
    while True:
        asked = time.monotonic()
        try:
            if message := connection.receive():
                connection.send(site.handle(message))
                heard = time.monotonic()
                continue
        except EXPIRED:  # connecting again would lose the next message too
            log.warning("The server stopped waiting while a message was on its way")
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.FORBIDDEN:  # which says the run has ended
                raise
        if asked - heard > REST_SECONDS:
            site.rest()
        # Our own server holds a pull until there is a message, and so has paused already.
        pause = min(IDLE_SECONDS, max(BUSY_SECONDS, (asked - heard) / 20))
        time.sleep(max(0, asked + pause - time.monotonic()))
