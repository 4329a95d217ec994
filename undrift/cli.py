"""The `undrift` command. Each subcommand imports its own code, so `--help` answers at once."""

import argparse
import signal
import sys
from collections.abc import Sequence

from conf.errors import UndriftError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting KEY=VALUE at a flag such as -m; Hydra does not.
    if any(word.startswith("-") for word in rest) or (rest and "overrides" not in arguments):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(arguments.command(arguments))
    except UndriftError as error:
        print(f"error: {error.with_notes()}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="undrift", description="Federated learning on Flower for clients whose data differ."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="train, in one run or a multirun",
        epilog="example: undrift run -m experiment=digits strategy=fedavg,scaffold seed=0,1,2",
    )
    run.add_argument("-m", "--multirun", action="store_true", help="run every combination")
    run.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    run.set_defaults(command=_run)

    resume = commands.add_parser("resume", help="go on from a run's last checkpoint")
    resume.add_argument("folder", metavar="RUN")
    resume.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    resume.set_defaults(command=_run, multirun=False)
    return parser


def _run(arguments: argparse.Namespace) -> int:
    from conf.overrides import parse

    jobs = parse(arguments.overrides, multirun=arguments.multirun)
    if "folder" in arguments:
        jobs[0]["resume"] = arguments.folder
    if arguments.multirun:
        from undrift.multirun import run_all

        return run_all(jobs)

    from server_app.console import describe_summary, show_log
    from server_app.resuming import config_for
    from undrift.engines import run

    show_log()
    print(describe_summary(run(config_for(jobs[0]))))
    return 0
