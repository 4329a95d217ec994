"""`deploy status`. It reads the run folder's JSON itself, so that it need not wait for PyTorch."""

import contextlib
import json
from pathlib import Path
from typing import Any

from conf.errors import RunFailedError
from server_app.observers.console import headline
from task.cells import aligned
from task.left_out import whom_left_out
from undrift.deploy.flower.registry import connected_clients
from undrift.deploy.folder import Deployment
from undrift.deploy.server.history import RunHistory

_SCORES = ("train_loss", "val_", "test_", "personal_", "new_", "epsilon")


def status_of(deployment: Deployment) -> dict[str, Any]:
    connected = None
    with contextlib.suppress(RunFailedError):
        connected = connected_clients(deployment)
    run = RunHistory(deployment.path).last()
    records, summary = _results(Path(run["folder"])) if run else ([], {})
    last = records[-1] if records else {}
    if run:
        scored = (r for r in reversed(records) if any(k.startswith(_SCORES[1:]) for k in r))
        scores = _scores(last) | _scores(next(scored, {})) | _scores(summary)
        run |= {"round": last.get("round", 0), "scores": scores}
        run["left_out"] = summary.get("left_out", {})
    sites = {}
    for client in deployment.clients():
        name = deployment.name(client)
        sites[name] = {
            "client": client,
            "connected": client in (connected or ()),
            "problem": last.get("dropped", {}).get(str(client)),
            "scores": _scores(summary.get("sites", {}).get(name, {})),
        }
    server = {"address": deployment.address, "running": connected is not None}
    return {"server": server, "sites": sites, "run": run}


def describe(status: dict[str, Any]) -> str:
    server, run = status["server"], status["run"]
    lines = [f"Server {server['address']}: {'running' if server['running'] else 'not running'}"]
    metric = run["metric"] if run else None
    rows, remarks = [["site", "state"]], [""]
    for name, site in status["sites"].items():
        rows.append([name, "connected" if site["connected"] else "away"])
        problem = [f"left out of the last round: {site['problem']}"] if site["problem"] else []
        remarks.append("  ".join([*headline(site["scores"], ["test"], metric), *problem]))
    table = zip(aligned(rows).splitlines(), remarks, strict=True)
    lines += ["", *(f"{row}  {remark}".rstrip() for row, remark in table), ""]
    if not run:
        return "\n".join([*lines, "No run yet"])
    if run.get("is_study") and not run["rounds"]:
        lines.append(f"Study {run['folder']}: {run['status']}")
    else:
        kind = "A study's run" if run.get("is_study") else "Run"
        progress = f"round {run['round']}/{run['rounds']}"
        lines.append(f"{kind} {run['folder']}: {run['status']}, {progress}")
    scores = "  ".join(headline(run["scores"], ["val", "test"], metric))
    lines += filter(None, [scores, whom_left_out(run, [metric]), run["reason"]])
    return "\n".join(lines)


def _scores(record: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in record.items()
        if key.startswith(_SCORES) and (isinstance(value, float) or key.endswith("_interval"))
    }


def _results(folder: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The folder may have been moved, and its last line may be half written."""
    records, summary = [], {}
    with contextlib.suppress(OSError, ValueError):
        records = [*map(json.loads, (folder / "metrics.jsonl").read_bytes().split(b"\n")[:-1])]
        summary = json.loads((folder / "summary.json").read_bytes())
    return records, summary
