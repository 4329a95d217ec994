"""The commands of `undrift deploy`."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from undrift.cli.arguments import (
    Federation,
    Formula,
    Margin,
    Multirun,
    RunFolder,
    Settings,
    Sites,
    TimeBudget,
    Trials,
)
from undrift.cli.studies import choose_on, describe_on, regress_on, validate_on
from undrift.cli.training import report

SiteFolder = Annotated[Path, Argument(metavar="SITE_DIR")]
EitherFolder = Annotated[Path, Argument(metavar="DIR|SITE_DIR")]
OtherPort = Annotated[int | None, Option(help="In place of the folder's.")]


def init(
    directory: Federation,
    sites: Annotated[
        str,
        Option(
            metavar="A,B,C",
            help="Their names, or how many to write.",
        ),
    ] = "3",
    host: Annotated[str, Option(help="The server's address, as sites see it.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port for sites.")] = 9092,
    control_port: Annotated[
        int | None, Option(help="On loopback only.  [default: the next]")
    ] = None,
) -> None:
    """Write a federation's certificates, keys and start commands."""
    from undrift.deploy import commands

    commands.init(directory, sites, host, port, control_port)


def allow(
    directory: SiteFolder, file: Annotated[Path, Argument(metavar="FILE")], settings: Settings
) -> None:
    """At a site: name its data, and list the columns that it offers."""
    from undrift.deploy.operating import site_folder
    from undrift.deploy.site.allow import allow

    allow(site_folder(directory), file, settings)


def check(directory: SiteFolder, settings: Settings) -> int:
    """At a site: show what would leave, and test all that it needs."""
    from undrift.deploy import operating

    return operating.check(directory, settings)


def local(
    directory: Federation,
    settings: Settings,
    serve: Annotated[bool, Option("--serve", help="Stay up for `flwr run` until Ctrl-C.")] = False,
    may_spend: Annotated[
        bool, Option("--spend-budget", help="Allow a run that spends the sites' privacy budgets.")
    ] = False,
) -> None:
    """Bring the federation up on loopback, train, and take it down."""
    from undrift.deploy import operating

    operating.local(directory, settings, serve, may_spend)


def run(
    directory: Federation, settings: Settings, sites: Sites = None, multirun: Multirun = False
) -> int:
    """Train on the running federation, in one run or a multirun."""
    if not multirun:
        from undrift.deploy import operating

        operating.run(directory, settings, sites)
        return 0
    from undrift.studies.conducting import conduct
    from undrift.studies.deployed_multirun import run_all

    root, status = conduct(run_all, settings, directory, sites)
    if any(root.glob("*/config.yaml")):
        report(root)
    return status


def describe(directory: Federation, settings: Settings, sites: Sites = None) -> None:
    """Show the sites side by side, and find where their files differ in meaning.

    Example: undrift deploy describe federation task=table
    """
    describe_on(directory, sites, settings)


def choose(
    directory: Federation,
    settings: Settings,
    sites: Sites = None,
    budget: TimeBudget = "5m",
    trials: Trials = None,
    margin: Margin = None,
) -> None:
    """Find the best method for the sites' data, and what each gains.

    Example: undrift deploy choose federation task=table task.label=outcome
    """
    choose_on(directory, sites, settings, budget, trials, margin)


def regress(
    directory: Federation, formula: Formula, settings: Settings, sites: Sites = None
) -> None:
    """Fit a regression, or Cox's model, to every row of every site.

    Example: undrift deploy regress federation "died ~ age + sex + log(crp)"
    """
    regress_on(directory, sites, formula, settings)


def validate(directory: Federation, settings: Settings, sites: Sites = None) -> None:
    """Leave each site out in turn, and score it with the others' model.

    Example: undrift deploy validate federation task=table task.label=outcome
    """
    validate_on(directory, sites, settings)


def score(
    directory: Federation, folder: RunFolder, settings: Settings, sites: Sites = None
) -> None:
    """Score a finished model at the sites, on the rows that it did not train on."""
    from undrift.studies.conducting import conduct
    from undrift.studies.validate.finished import refuse_training, score_sites

    refuse_training(settings)  # before it waits for the server
    print(conduct(functools.partial(score_sites, folder), settings, directory, sites))


def status(
    directory: Federation, as_json: Annotated[bool, Option("--json", help="As JSON.")] = False
) -> None:
    """Show the sites, and the last run's round and scores."""
    from undrift.deploy import operating

    operating.status(directory, as_json)


def stop(directory: Federation) -> None:
    """Interrupt the run, so that it can be resumed."""
    from undrift.deploy import operating

    operating.stop(directory)


def logs(
    directory: EitherFolder,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on as it grows.")] = False,
) -> None:
    """Show the last run's log, or a site's audit log."""
    from undrift.deploy import operating

    operating.logs(directory, follow)


def add(
    directory: Federation,
    name: Annotated[str | None, Argument()] = None,
    public_key: Annotated[Path | None, Option(help="Of a key that the site made itself.")] = None,
) -> None:
    """Add a site, or replace a site's key."""
    from undrift.deploy import commands

    commands.add(directory, name, public_key)


def revoke(directory: Federation, site: str) -> None:
    """Shut a site out."""
    from undrift.deploy import commands

    commands.revoke(directory, site)


def register(directory: Federation) -> None:
    """Give the running server the sites' keys."""
    from undrift.deploy import commands

    commands.register(directory)


def serve(
    directory: Federation,
    host: Annotated[str | None, Option(help="The address to listen on.")] = None,
    port: OtherPort = None,
    control_port: OtherPort = None,
) -> None:
    """Be the server; server/start.sh calls this."""
    from undrift.deploy import operating

    operating.serve(directory, host, port, control_port)


def node(
    directory: SiteFolder,
    superlink: Annotated[
        str | None, Option(metavar="HOST:PORT", help="In place of node.toml's server.")
    ] = None,
) -> None:
    """Be a site; its start.sh calls this."""
    from undrift.deploy import operating

    operating.node(directory, superlink)
