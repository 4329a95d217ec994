"""The text of the start scripts, systemd units and node configs."""

import shlex
import sysconfig

import tomli_w

from undrift.engines.flower_tools import QUIET

HOME = "/opt/undrift"
EXECUTABLE = 0o755
SERVER_COMMAND, NODE_COMMAND = "undrift deploy serve ..", "undrift deploy node ."

POLICY = """
# The policy: what the server may ask of this site. An edit holds from the next message.
# It offers no column that is not listed. `undrift deploy allow` writes the lists.
# policy.labels = ["outcome"]            # the columns that may be predicted
# policy.features = ["age", "sex"]       # the columns that a model may read
# policy.person = "patient_id"           # whose row it is, so that people are counted
# policy.split_by = ["ward"]             # further columns for task.group, task.id and task.time
# policy.columns = ["age", "sex", "outcome"]  # all their names, if the file has no header
# policy.min_rows = 10                   # people behind anything that leaves; by default 5
# policy.rows = 300                      # its size, as record-level runs are told it
# policy.tasks = ["digits"]              # built-in tasks, whose files have no named columns
# policy.secure_aggregation = true       # only masked updates leave
# policy.min_noise = 1.0                 # the least privacy.noise
# policy.max_epsilon = 3.0               # only record-level runs, and this epsilon for all together
# policy.delta = 1e-6                    # at which that epsilon holds
# policy.noised_scores = false           # those runs get no scores from this site
# policy.modules = ["my_strategy"]       # your own code, installed here
# policy.pretrained = ["FacebookAI/roberta-base"]  # models that may be downloaded
"""


def start_script(command: str) -> str:
    """Return a script that runs `command` in its own folder. Its arguments override ours."""
    quiet = " ".join(f"{name}={value}" for name, value in QUIET.items())
    return f"""\
#!/bin/sh
set -eu
cd "$(dirname "$0")"
# Undrift's environment: the one that wrote this file if it is here, or else the one on PATH.
export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"
export {quiet}
export FLWR_HOME="$PWD/.flwr" UNDRIFT_CACHE="${{UNDRIFT_CACHE:-$PWD/cache}}"
exec {command} "$@"
"""


def systemd_unit(description: str, folder: str) -> str:
    """Return a unit for a machine that has the environment and `folder` under /opt/undrift."""
    path = f"{HOME}/{folder}".replace("%", "%%")
    quoted = path.replace('"', r"\"")
    return f"""\
# Copy this to /etc/systemd/system as root. Never link it from a folder that the service can write.
[Unit]
Description={description.replace("%", "%%")}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User=undrift
Environment=PATH={HOME}/.venv/bin:/usr/local/bin:/usr/bin:/bin
WorkingDirectory={path}
ExecStart=/bin/sh start.sh
Restart=always
RestartSec=10
UMask=0077
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=strict
ProtectHome=yes
ReadWritePaths="{quoted}"
Environment="HF_HOME={quoted}/cache/huggingface"

[Install]
WantedBy=multi-user.target
"""


def node_config(client: int, name: str | None, server: str) -> str:
    own = tomli_w.dumps({"name": name, "server": server} if name else {"server": server})
    return f"""\
# This site's own settings. A run cannot override them. Paths may be relative to this folder.
{own}partition-id = {client}
state = "state"
device = "auto"  # or cpu, cuda, cuda:N

# The site's data: one file, or a folder with train and test files.
# Without it, the site takes a share of the built-in digits, as in a simulation.
# data = "/path/to/data"

# For text tasks on a machine that cannot reach the Hugging Face hub.
# tokenizer = "/path/to/tokenizer"
# pretrained = "/path/to/transformer"
{POLICY}"""
