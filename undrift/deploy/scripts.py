"""The text of the start scripts, systemd units and node configs."""

import shlex
import sysconfig
from collections.abc import Sequence

from undrift.engines.flower_tools import QUIET

HOME = "/opt/undrift"

REGISTER = """\
# The SuperLink starts knowing no keys. Arguments may move it, so then the caller must do this.
if [ $# -eq 0 ]; then undrift deploy register .. & fi
"""


def start_script(command: Sequence[str], before: str = "") -> str:
    """Return a script that runs `command` in its own folder. Its arguments override ours."""
    quiet = " ".join(f"{name}={value}" for name, value in QUIET.items())
    words = shlex.join(command).replace(" --", " \\\n  --")
    return f"""\
#!/bin/sh
set -eu
cd "$(dirname "$0")"
# Undrift's environment: the one that wrote this file if it is here, or else the one on PATH.
export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"
export {quiet}
export FLWR_HOME="$PWD/.flwr" UNDRIFT_CACHE="${{UNDRIFT_CACHE:-$PWD/cache}}"
{before}exec {words} "$@"
"""


def systemd_unit(description: str, folder: str) -> str:
    """Return a unit for a machine that has the environment and `folder` under /opt/undrift."""
    return f"""\
[Unit]
Description={description}
Wants=network-online.target
After=network-online.target
# Never give up: the SuperLink refuses a killed node for about a minute.
StartLimitIntervalSec=0

[Service]
User=undrift
Environment=PATH={HOME}/.venv/bin:/usr/local/bin:/usr/bin:/bin
ExecStart={HOME}/{folder}/start.sh
Restart=always
RestartSec=10
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=strict
ProtectHome=yes
ReadWritePaths={HOME}/{folder}
Environment=HF_HOME={HOME}/{folder}/cache/huggingface

[Install]
WantedBy=multi-user.target
"""


def node_config(client: int) -> str:
    return f"""\
# This site's own settings. A run cannot override them. Paths may be relative to this folder.
partition-id = {client}
state = "state"
device = "auto"  # or cpu, cuda, cuda:N

# The site's data: one file, or a folder with train and test files.
# Without it, the site takes a share of the run's data, as in a simulation.
# data = "/path/to/data"

# For text tasks on a machine that cannot reach the Hugging Face hub.
# tokenizer = "/path/to/tokenizer"
# pretrained = "/path/to/transformer"
"""
