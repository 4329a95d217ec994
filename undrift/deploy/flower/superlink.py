"""Flower's SuperLink on two ports: one for the sites, and one on loopback for all the rest."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from types import SimpleNamespace

import uvicorn
from flwr.common.constant import ISOLATION_MODE_PROCESS, TRANSPORT_TYPE_GRPC_RERE
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig, load_control_authn_plugin
from flwr.superlink.main import create_app
from flwr.superlink.servicer.control import control_handlers

from conf.errors import BadInputError
from undrift.deploy.flower.gateway import Gateway
from undrift.deploy.flower.registry import match_keys
from undrift.deploy.flower.routes import OPERATOR
from undrift.deploy.folder import Deployment
from undrift.engines.flower_tools import flower_environment

log = logging.getLogger("undrift")

KEEP_ALIVE_SECONDS = 75
"""Longer than a client's, so that no request meets a connection that is being closed."""


def serve(deployment: Deployment, host: str) -> None:
    logging.getLogger("flwr").setLevel(logging.WARNING)
    sockets, secret = listening(deployment, host), secrets.token_bytes(32)
    server = web_server(deployment, secret)
    log.info("%s, on %s:%d", deployment.accepted, host, deployment.port)
    with _superexec(deployment, secret):
        server.run(sockets)


def listening(deployment: Deployment, host: str) -> list[socket.socket]:
    return [_socket(host, deployment.port), _socket("127.0.0.1", deployment.control_port)]


def web_server(deployment: Deployment, secret: bytes) -> uvicorn.Server:
    config = _flower_config(deployment, secret)
    gateway = Gateway(create_app(config, SuperLinkLifespan), deployment)
    handlers = {
        "ListNodes": control_handlers.list_nodes,
        "RegisterNode": control_handlers.register_node,
    }
    calls = {
        n: functools.partial(h, account=OPERATOR, state=gateway.state) for n, h in handlers.items()
    }
    match_keys(deployment, SimpleNamespace(**calls))
    settings = uvicorn.Config(
        gateway,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        log_config=None,  # uvicorn's own would close every log handler in the process
        log_level="warning",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(settings)
    gateway.routes.is_closing = lambda: server.should_exit
    return server


@contextlib.contextmanager
def _superexec(deployment: Deployment, secret: bytes) -> Iterator[None]:
    """Run what starts the ServerApp of `flwr run`. Flower's SuperLink would give it no secret."""
    command = ["flower-superexec", "--runtime-api-address", deployment.control_address]
    command += ["--root-certificates", str(deployment.server / "ca.crt")]
    command += ["--parent-pid", str(os.getpid()), "--superexec-auth-secret-file", "/dev/stdin"]
    reader, writer = os.pipe()
    os.write(writer, secret)
    os.close(writer)
    env = flower_environment(deployment.server / ".flwr")
    process = subprocess.Popen(command, stdin=reader, env=env, start_new_session=True)
    os.close(reader)
    try:
        yield
    finally:
        process.terminate()


def _socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise BadInputError(f"cannot listen on {host}:{port}: {error}") from None


def _flower_config(deployment: Deployment, secret: bytes) -> SuperLinkLifespanConfig:
    """Flower knows only the control port, to which it points the processes of `flwr run`."""
    authority, certificate, key = (
        deployment.server / name for name in ("ca.crt", "server.pem", "server.key")
    )
    try:
        contents = authority.read_bytes(), certificate.read_bytes(), key.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {error.filename}: {error.strerror}") from None
    return SuperLinkLifespanConfig(
        host="127.0.0.1",
        port=deployment.control_port,
        insecure=False,
        certificates=contents,
        ssl_ca_certfile=str(authority),
        ssl_certfile=str(certificate),
        ssl_keyfile=str(key),
        enable_supernode_auth=True,
        authn_plugin=load_control_authn_plugin(),
        database=FLWR_IN_MEMORY_DB_NAME,
        isolation=ISOLATION_MODE_PROCESS,
        runtime_dependency_install=False,
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        control_address="",
        fleet_api_address=None,
        health_server_address=None,
        superexec_auth_secret=secret,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        enable_event_log=False,
        artifact_provider=None,
        simulation=False,
    )
