"""What every command shares: the log, the user's own modules, and the exit status."""

import os
import select
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from conf.errors import UndriftError, plain_memory_errors
from conf.groups import import_from_here
from server_app.observers.console import show_log

INTERRUPTED, OUTPUT_CLOSED = 130, 141


class Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        return super().get_help(ctx).replace("\\[", "[")  # Typer escapes these even without markup

    def invoke(self, ctx: Any) -> NoReturn:
        show_log()
        # Not from inside a run folder, which may be someone else's.
        if not Path.cwd().is_relative_to(Path(ctx.params.get("folder", os.devnull)).resolve()):
            import_from_here()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal, without nohup
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            with plain_memory_errors():
                status = super().invoke(ctx) or 0
            print(end="", flush=True)  # here, where a closed pipe is caught
        except UndriftError as error:
            print(f"error: {error.with_notes()}", file=sys.stderr)
            status = error.exit_status
        except KeyboardInterrupt:
            status = INTERRUPTED
        except (BrokenPipeError, EOFError) as error:
            if not _is_output_closed():  # Typer would end without saying where it happened
                raise RuntimeError(repr(error)) from error
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            status = OUTPUT_CLOSED
        raise typer.Exit(status)


def _is_output_closed() -> bool:
    """As under `| head`. Any other broken pipe is a fault."""
    watcher = select.poll()
    watcher.register(sys.stdout, select.POLLERR)
    return bool(watcher.poll(0))
