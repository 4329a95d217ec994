"""The `undrift` command. Each subcommand imports its own code, so `--help` answers at once."""

import argparse
import os
import select
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from conf.errors import DIVERGED, BadInputError, RunFailedError, UndriftError
from conf.groups import OPEN_GROUPS, import_from_here
from server_app.observers.console import show_log
from undrift.cli import imports
from undrift.deploy.parser import add_deploy

if TYPE_CHECKING:
    from conf.overrides import Overrides

INTERRUPTED, OUTPUT_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting KEY=VALUE at a flag such as -m; Hydra does not.
    if any(word.startswith("-") for word in rest) or (rest and "overrides" not in arguments):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    arguments.is_own_process = argv is None
    show_log()
    # Not from inside a run folder, which may be someone else's.
    if not Path.cwd().is_relative_to(Path(getattr(arguments, "folder", os.devnull)).resolve()):
        import_from_here()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = int(arguments.command(arguments))
        print(end="", flush=True)  # here, where a closed pipe is caught
        return status
    except UndriftError as error:
        print(f"error: {error.with_notes()}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        if not _is_output_closed():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return OUTPUT_CLOSED


def _is_output_closed() -> bool:
    """As under `| head`. Any other broken pipe is a fault."""
    watcher = select.poll()
    watcher.register(sys.stdout, select.POLLERR)
    return bool(watcher.poll(0))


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
    run.add_argument("--may-diverge", action="store_true", help="exit with 0 if training diverges")
    run.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    run.set_defaults(command=_run)

    resume = commands.add_parser("resume", help="go on from a run's last checkpoint")
    resume.add_argument("folder", metavar="RUN")
    resume.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    resume.set_defaults(command=_run, multirun=False, may_diverge=False)

    partition = commands.add_parser("partition", help="show and plot a split, and train nothing")
    partition.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    partition.set_defaults(command=_partition)

    draft = commands.add_parser("schema", help="draft a task.schema from data that are public")
    draft.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    draft.set_defaults(command=_schema)

    predict = commands.add_parser("predict", help="label new examples, as CSV on standard output")
    predict.add_argument("folder", type=Path, metavar="RUN", help="or a site's model folder")
    predict.add_argument("file", type=Path, metavar="FILE")
    predict.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    _add_choice_of_model(predict)
    predict.add_argument("--probabilities", action="store_true", help="add one for every class")
    predict.set_defaults(command=_predict)

    export = commands.add_parser("export", help="write a model for other programs to run")
    export.add_argument("folder", type=Path, metavar="RUN", help="or a site's model folder")
    export.add_argument("out", type=Path, metavar="OUT", help="the file or folder to write")
    export.add_argument("--format", choices=["onnx", "huggingface"], default="onnx")
    export.add_argument("--adapter", action="store_true", help="keep LoRA apart from the model")
    _add_choice_of_model(export)
    export.set_defaults(command=_export)

    personalize = commands.add_parser("personalize", help="adapt a run to a new user's data")
    personalize.add_argument("folder", type=Path, metavar="RUN")
    personalize.add_argument("file", type=Path, metavar="FILE", help="labelled examples")
    personalize.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    personalize.set_defaults(command=_personalize)

    _add_experiments(commands)
    add_deploy(commands.add_parser("deploy", help="set up and run a real federation"))
    return parser


def _add_choice_of_model(command: argparse.ArgumentParser) -> None:
    whose = command.add_mutually_exclusive_group()
    whose.add_argument("--client", metavar="NAME", help="use its own predictor; by name or number")
    whose.add_argument("--site", metavar="NAME", help="the same, for a name that is a number")
    whose.add_argument("--best", action="store_true", help="use the best round on validation")


def _add_experiments(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    choose = commands.add_parser(
        "choose",
        help="find the algorithm that suits your data, and what each site gains",
        epilog="example: undrift choose task=table task.sites=hospitals task.label=outcome",
    )
    choose.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    choose.add_argument("--budget", default="5m", help="such as 90s or 2h (default: 5m)")
    choose.add_argument("--trials", type=int, help="for each method on a split (default: 5)")
    choose.add_argument("--margin", type=float, help="the gain too small to matter (default: 0.01)")
    choose.set_defaults(command=_choose)

    sweep = commands.add_parser(
        "sweep",
        help="tune on validation data, then run the best on fresh seeds",
        epilog="example: undrift sweep strategy=fedavg,scaffold 'local.lr=interval(0.01,1)'",
    )
    sweep.add_argument("overrides", nargs="*", metavar="KEY=VALUES")
    sweep.add_argument("--trials", type=int, help="for each strategy (default: 20)")
    sweep.add_argument("--seeds", type=int, default=5, help="fresh ones for the best (default: 5)")
    sweep.add_argument("--export-wandb", type=Path, metavar="DIR", help="only write wandb sweeps")
    sweep.set_defaults(command=_sweep)

    report = commands.add_parser("report", help="compare the runs below a folder")
    report.add_argument("folder", type=Path, metavar="DIR")
    report.add_argument("--metric", help="a key of summary.json to rank by")
    report.add_argument("--target", type=float, help="the score to count rounds to")
    report.add_argument("--baseline", metavar="METHOD", help="of the exports (default: fedavg)")
    report.set_defaults(command=_report)

    new = commands.add_parser("new", help="start a strategy or an aggregator of your own")
    new.add_argument("group", choices=OPEN_GROUPS)
    new.add_argument("name", metavar="NAME")
    new.set_defaults(command=_new)
    commands.add_parser("list", help="strategies, tasks, models and presets").set_defaults(
        command=_list
    )


def _partition(arguments: argparse.Namespace) -> int:
    from conf.compose import compose
    from undrift.studies.partition_view import show_partition

    show_partition(compose(arguments.overrides))
    return 0


def _schema(arguments: argparse.Namespace) -> int:
    from conf.compose import compose
    from undrift.studies.schema_draft import draft

    print(draft(compose(arguments.overrides)), end="")
    return 0


def _predict(arguments: argparse.Namespace) -> int:
    imports.load("server_app.storage.models", "undrift.inference.predict")
    from server_app.storage.models import open_model
    from undrift.inference.predict import predict

    overrides = {}
    if arguments.overrides:
        from conf.overrides import parse

        overrides = parse(arguments.overrides)[0]
    exported = open_model(arguments.folder, arguments.best, arguments.client, arguments.site)
    is_table = exported.config.task.name == "table" and arguments.file.suffix.lower() != ".parquet"
    if arguments.is_own_process and is_table:
        imports.spare_pandas()
    predict(exported, arguments.file, overrides, arguments.probabilities).write(sys.stdout)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from server_app.storage.models import open_model
    from undrift.export.writing import export

    exported = open_model(arguments.folder, arguments.best, arguments.client, arguments.site)
    print(export(exported, arguments.out, arguments.format, arguments.adapter))
    return 0


def _personalize(arguments: argparse.Namespace) -> int:
    from conf.overrides import parse
    from undrift.inference.personalize import personalize

    out, account = personalize(arguments.folder, arguments.file, parse(arguments.overrides)[0])
    print(f"{account}\nTo use it: undrift predict {shlex.quote(str(out))} FILE")
    return 0


def _list(arguments: argparse.Namespace) -> int:
    from undrift.cli.listing import list_choices

    print(list_choices())
    return 0


def _new(arguments: argparse.Namespace) -> int:
    from undrift.cli.starter import start

    written = ", ".join(map(str, start(arguments.group, arguments.name)))
    print(f"Wrote {written}. To try it: undrift run {arguments.group}={arguments.name}")
    return 0


def _choose(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    imports.load("undrift.engines.running")
    from undrift.studies.choose.command import Budget, choose

    budget = Budget.of(arguments.budget, started)
    _show_report(choose(arguments.overrides, budget, arguments.trials, arguments.margin))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    _show_report(arguments.folder, arguments.metric, arguments.target, arguments.baseline)
    return 0


def _show_report(
    folder: Path,
    metric: str | None = None,
    target: float | None = None,
    baseline: str | None = None,
) -> None:
    from undrift.report.comparison import compare
    from undrift.report.writing import write_report

    comparison = compare(folder, metric=metric)
    print(f"\n{comparison}\n\nReport: {write_report(comparison, folder, target, baseline)}")


def _sweep(arguments: argparse.Namespace) -> int:
    from undrift.experiments.sweep.command import sweep

    root, status = sweep(
        arguments.overrides, arguments.trials, arguments.seeds, arguments.export_wandb
    )
    if root:
        _show_report(root)
    return status


def _multirun(jobs: "Sequence[Overrides]", launcher: Sequence[str]) -> int:
    from undrift.experiments.multirun import run_all

    root, status = run_all(jobs, launcher)
    if any(root.glob("*/config.yaml")):
        _show_report(root)
    return status


def _run(arguments: argparse.Namespace) -> int:
    from conf.overrides import parse
    from undrift.experiments.launching import split_launcher

    settings, launcher = split_launcher(arguments.overrides)
    jobs = parse(settings, multirun=arguments.multirun)
    if "folder" in arguments:
        jobs[0]["resume"] = arguments.folder
    if arguments.multirun and arguments.may_diverge:
        raise BadInputError("--may-diverge is for a single run")
    workers, is_local = jobs[0].get("workers"), jobs[0].get("engine") != "flower"
    if isinstance(workers, int) and workers > 1 and is_local and not arguments.multirun:
        from undrift.engines.workers import start_early

        start_early(workers)
    imports.load("undrift.engines.running")
    if arguments.multirun:
        return _multirun(jobs, launcher)
    if launcher:
        raise BadInputError(f"{launcher[0]} is for a multirun; add -m")

    from server_app.observers.console import describe_summary
    from server_app.startup.resuming import config_for
    from undrift.engines.running import run

    try:
        print(describe_summary(run(config_for(jobs[0]))))
    except RunFailedError as error:
        if not (arguments.may_diverge and DIVERGED in str(error)):
            raise
        print(error, file=sys.stderr)
    return 0
