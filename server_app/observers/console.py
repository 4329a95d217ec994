"""What a run prints."""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conf.validation import counted
from task.cells import aligned
from task.left_out import whom_left_out

log = logging.getLogger("undrift")


LOW_RECALL = 0.5
LISTED_SITES, LISTED_SCORES = 30, 6


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because Flower and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


class Relay(logging.Handler):
    """Passes the log to the `undrift` command that started this ServerApp, as JSON lines."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        status = getattr(record, "exit_status", None)
        entry = {"level": record.levelno, "text": record.getMessage(), "exit_status": status}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")


def show_log(level: int = logging.INFO) -> None:
    log.handlers, log.propagate = [_CurrentStderr()], False
    log.setLevel(level)


def headline(scores: Mapping[str, Any], splits: Sequence[str], name: str | None) -> list[str]:
    """Word the main score of each split, whose `name` format 1 does not give."""
    splits, names = [*splits, "personal", "new_client"], [name] if name else ["accuracy", "rmse"]
    keys = [*(f"{split}_{name}" for split in splits for name in names), "epsilon"]
    words = [
        f"{k.replace('_', ' ')} {_with_interval(scores, k)}"
        for k in keys
        if scores.get(k) is not None
    ]
    return [f"distance {scores['distance']:.3g}"] if "distance" in scores else words


def _with_interval(scores: Mapping[str, Any], key: str) -> str:
    if interval := scores.get(f"{key}_interval"):
        return "{:.3f} (95% interval {:.3f} to {:.3f})".format(scores[key], *interval)
    return f"{scores[key]:.4f}"


def describe_summary(summary: Mapping[str, Any]) -> str:
    parts = [f"{summary['status']} after {counted(summary['rounds'], 'round')}"]
    if summary["reason"]:
        parts[0] += f" ({summary['reason']})"
    if not summary.get("has_global_model", True):
        parts.append("no global model")
    metric = summary.get("metric")
    parts += headline(summary, ["test"], metric)
    if (constant := (summary.get("constant") or {}).get(f"test_{metric}")) is not None:
        kind = "the last value" if "test_last_value_rmse" in summary else "a constant predictor"
        parts.append(f"{kind} {constant:.4f}")
    if summary["test_f1"] is not None and metric != "f1":
        parts.append(f"F1 {summary['test_f1']:.4f}")
    recall = summary.get("test_recall") or {}
    if "test_sensitivity" in summary and metric != "sensitivity":
        parts.append(f"sensitivity {_with_interval(summary, 'test_sensitivity')}")
    elif recall and min(recall.values()) < LOW_RECALL:
        worst = min(recall, key=recall.__getitem__)
        parts.append(f"lowest recall {recall[worst]:.2f} (label {worst[:20]!r})")
    shown = [name for name in ("f1", "sensitivity") if summary.get(f"test_{name}") is not None]
    if caveat := whom_left_out(summary, [metric, *shown]):
        parts.append(caveat)
    if summary.get("scores_outside_epsilon"):
        parts.append("scores outside epsilon")
    megabytes = (summary["bytes_up"] + summary["bytes_down"]) / 1e6
    parts += [f"{megabytes:,.1f} MB", f"{summary['seconds']:.1f} s"]
    if "virtual_seconds" in summary:
        parts.append(f"{summary['virtual_seconds']:,.1f} s of virtual time")
    return ", ".join(parts)


def describe_sites(summary: Mapping[str, Any]) -> str:
    """Return a table of each named site's test scores, the run's metric first."""
    sites, first = summary.get("sites") or {}, f"test_{summary.get('metric')}"
    found = (k for site in sites.values() for k, v in site.items() if isinstance(v, float))
    keys = sorted(dict.fromkeys(found), key=lambda k: (k != first, k == "test_loss"))[
        :LISTED_SCORES
    ]
    rows = [
        ["site", "rows", "test rows", *(k.removeprefix("test_").replace("_", " ") for k in keys)]
    ]
    for name, site in list(sites.items())[:LISTED_SITES]:
        scores = (f"{site[key]:.3f}" if key in site else "-" for key in keys)
        rows.append([name, f"{site['rows']:,}", f"{site['test_rows']:,}", *scores])
    if len(sites) <= LISTED_SITES:
        return aligned(rows)
    return f"{aligned(rows)}\n... and {len(sites) - LISTED_SITES} more in summary.json"
