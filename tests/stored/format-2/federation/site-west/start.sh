#!/bin/sh
set -eu
cd "$(dirname "$0")"
# Undrift's environment: the one that wrote this file if it is here, or else the one on PATH.
export PATH=/opt/undrift/bin:"$PATH"
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
export FLWR_HOME="$PWD/.flwr" UNDRIFT_CACHE="${UNDRIFT_CACHE:-$PWD/cache}"
exec undrift deploy node . "$@"
