"""The arguments of `undrift deploy`. Its code is imported on use."""

import argparse
from pathlib import Path


def add_deploy(deploy: argparse.ArgumentParser) -> None:
    deploy.set_defaults(command=_deploy)
    actions = deploy.add_subparsers(required=True, dest="action", metavar="ACTION")

    def action(name: str, purpose: str, folder: str = "DIR") -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=purpose, description=purpose)
        parser.add_argument("dir", type=Path, metavar=folder)
        return parser

    init = action("init", "write a federation's certificates, keys and start commands")
    init.add_argument(
        "--sites",
        default="3",
        metavar="A,B,C",
        help="their names. A number, or none, gives that many sites that trust the server",
    )
    init.add_argument("--host", default="127.0.0.1", help="the server's address, as sites see it")
    init.add_argument("--port", type=int, default=9092, help="the port for sites (default: 9092)")
    init.add_argument("--control-port", type=int, help="on loopback only (default: the next)")
    check = action("check", "at a site: show what would leave, and test all it needs", "SITE_DIR")
    local = action("local", "bring it up on loopback, train, and take it down")
    local.add_argument("--serve", action="store_true", help="stay up for `flwr run` until Ctrl-C")
    run = action("run", "train on the running federation")
    score = action("score", "score a finished model at the sites, and train nothing")
    score.add_argument("model", type=Path, metavar="RUN")
    for parser in (run, score):
        parser.add_argument("--sites", metavar="A,B", help="only these (default: all)")
    for parser in (check, local, run, score):
        parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    status = action("status", "show the sites, and the last run's round and scores")
    status.add_argument("--json", action="store_true", help="as JSON")
    action("stop", "interrupt the run, so that it can be resumed")
    logs = action("logs", "show the last run's log, or a site's audit log", "DIR|SITE_DIR")
    logs.add_argument("-f", "--follow", action="store_true", help="go on as it grows")

    add = action("add", "add a site, or replace a site's key")
    add.add_argument("name", nargs="?", metavar="NAME")
    add.add_argument("--public-key", type=Path, help="of a key that the site made itself")
    action("revoke", "shut a site out").add_argument("site", metavar="SITE")
    action("register", "give the running server the sites' keys")
    action("upgrade", "put the sites under a policy, and close the server", "DIR|SITE_DIR")

    serve = action("serve", "be the server; server/start.sh calls this")
    serve.add_argument("--host", help="the address to listen on")
    serve.add_argument("--port", type=int, help="in place of the folder's")
    serve.add_argument("--control-port", type=int, help="in place of the folder's")
    node = action("node", "be a site; its start.sh calls this", "SITE_DIR")
    node.add_argument("--superlink", metavar="HOST:PORT", help="in place of node.toml's server")


def _deploy(arguments: argparse.Namespace) -> int:
    from undrift.deploy import commands, operating

    action = getattr(commands, arguments.action, None) or getattr(operating, arguments.action)
    return int(action(arguments) or 0)
