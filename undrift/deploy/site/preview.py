"""What would leave a site in a run, found by putting a server's first message to its rules."""

import functools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from flwr.app import Context, RecordDict

from client_app.node import Node
from client_app.policy import RefusedError
from client_app.site.budget import planned
from client_app.site.request import Request, Session
from client_app.site.rules import enforce
from client_app.site.site_config import SiteConfig
from conf.compose import compose, compose_jobs
from conf.errors import BadInputError
from conf.overrides import Overrides
from conf.schema import Config, Form, schema_of
from conf.validation import listed, printable
from server_app.startup.findings import has_findings
from strategies.parts.sharing import groups_of
from strategies.queries.columns import Columns
from strategies.queries.self_check import own_findings
from strategies.queries.summaries import Summaries
from strategies.queries.suppression import with_complements
from strategies.runtime.lookup import find_strategy
from strategies.runtime.overrides import asks
from strategies.transport.protocol import Hello
from task.cells import aligned
from task.data import features
from task.data.overview import show_notes
from task.data.people import is_small
from task.findings.finding import as_text, unaccepted
from task.loading.data import Data, loading_once
from task.objectives.lookup import objective_for
from task.training.trainer import Trainer
from undrift.deploy.flower.fleet import unsent_query

_HINT = "Add the run's settings, such as task=table task.label=COLUMN, to see what it would learn"


def preview(folder: Path, own: SiteConfig, settings: Sequence[str]) -> str:
    node = Node.of(Context(0, 0, own.node_config(folder), RecordDict(), {}))
    if node.data and not Path(node.data).exists():
        raise BadInputError(f"{node.data} does not exist")
    if settings:
        return _under(compose(settings), node, own, folder)
    if own.policy.max_epsilon:
        return f"it is there. Only record-level runs are allowed.\n{_HINT}"
    if not node.data:
        raise BadInputError(
            "node.toml names no data, so the site can train only on the built-in digits"
        )
    try:
        config, guess = _guessed(own)
        return (
            f"with no settings given, read as {guess}\n{_under(config, node, own, folder)}\n{_HINT}"
        )
    except BadInputError as error:
        how = "is refused" if isinstance(error, RefusedError) else "is not read"
        return f"it is there, but as a plain table it {how} ({error.with_notes()}).\n{_HINT}"


def _guessed(own: SiteConfig) -> tuple[Config, str]:
    """Take the data for a table, with all that the policy allows as features."""
    policy = own.policy
    if not policy.labels:
        raise BadInputError("its policy lists no label")
    label = policy.labels[-1]
    given: Overrides = {"task": "table", "task.label": label, "task.columns": policy.columns}
    given |= {
        "privacy.secure_aggregation": policy.secure_aggregation,
        "privacy.noise": policy.min_noise,
    }
    return compose_jobs([given])[0][1], f"task=table task.label={printable(label)}"


def _under(config: Config, node: Node, own: SiteConfig, folder: Path) -> str:
    hello = unsent_query(Hello(config=config).to_record())
    with loading_once():
        enforce(own.policy, request := Request(hello, Session(), node, own.policy, folder))
        if not node.data:
            return "the site has no data of its own, so nothing of any would leave"
        data, config = request.data, node.with_own_paths(config)
    if not data or data.split_sizes[0] < own.policy.min_rows:
        return f"the site would sit out, with fewer than {own.policy.min_rows} people to train on"
    show_notes(data.raw.notes)
    lines = [*_names(data, config), *_figures(data, config), *_checks(data, config, own)]
    lines += _updates(data, config)
    if config.egress.has_ledger and node.ledger:
        more = planned(request, config.rounds)
        spent, total = node.ledger.epsilon(), node.ledger.epsilon(more)
        lines.append(f"Its training would take the site's epsilon from {spent:.4g} to {total:.4g}")
        if reason := node.ledger.shortfall(more):
            raise RefusedError("policy.max_epsilon", f"the run {reason}")
    return f"the policy allows this run. From {node.data} would leave:\n" + textwrap.indent(
        "\n".join(lines), "  "
    )


def _names(data: Data, config: Config) -> Iterator[str]:
    signature = data.named
    train, validation, test = data.split_sizes
    yield f"Rows: {train:,} for training, {validation:,} for validation, {test:,} for test"
    yield f"Digests of the data and of its split: {data.source[:12]}..., {data.fingerprint[:12]}..."
    if signature.absent and not data.settings.secret:
        yield f"That it lacks: {_all(signature.absent)}"
    if schema_of(config.task):
        yield "No names of labels or categories, since task.schema gives them"
        return
    masked = ", masked" if config.egress.names is Form.MASKED else ""
    if signature.classes:
        yield f"Labels{masked}: {_all(signature.classes)}"
    if signature.columns:
        titles = [column.title or column.name for column in signature.columns]
        yield f"Columns, with any units and decimal marks: {_all(titles)}"
    else:
        yield f"The shape of an example: {signature.shape}" + ", and the tokenizer" * bool(
            data.tokenizer
        )
    for column in signature.columns:
        if column.categories is not None:
            yield f"Categories of {printable(column.name)}{masked}: {_all(column.categories)}"


def _figures(data: Data, config: Config) -> Iterator[str]:
    if config.egress.has_ledger:
        yield "No statistics. At most one noised histogram for the scores, counted in epsilon"
        return
    if config.egress.sums is Form.MASKED:
        yield "Masked, so that the server learns only the sums over all sites:"
    elif not config.egress.sums:
        yield "No statistics and no scores, since privacy is on"
        return
    signature, least = data.named, data.settings.min_rows
    if signature.classes:
        count = objective_for(config.task, data.signature).label_counts
        trained, tested = (_cells(count(rows.labels), least) for rows in (data.train, data.test))
        yield f"Rows of each label: {trained} for training, {tested} for test"
    if (signature.columns or signature.targets) and not schema_of(config.task):
        told = features.with_statistics(signature, functools.partial(data.sums, signature))
        table = [["column", "filled", "mean", "deviation"]]
        for c in [*told.columns, *told.targets]:
            numbers = [f"{c.mean:.4g}", f"{c.sd:.4g}"] if c.count else ["withheld", ""]
            table.append(
                [
                    printable(c.name),
                    f"{c.count:,}",
                    *(["", ""] if c.categories is not None else numbers),
                ]
            )
        yield textwrap.indent(aligned(table), "  ")
        for c in (c for c in told.columns if c.shares):
            rows = [round(share * c.count) for share in c.mix]
            yield f"Rows of each category of {printable(c.name)}: {rows}"
        if merged := sorted({signature.columns[e.column].name for e in data.edits(signature)}):
            yield f"Values of fewer than {least} people count as the usual one in: {_all(merged)}"
    yield "At each evaluation: the loss and tallies of the model's outputs on the held-out rows"


def _checks(data: Data, config: Config, own: SiteConfig) -> Iterator[str]:
    """What would leave so that differences in writing are found, and those that it finds alone."""
    if not has_findings(config.task):
        return
    columns = Columns(data.raw.splits["train"], data.raw, data.named, config.task)
    if config.egress.is_unrestricted:
        query = Summaries.covering([data.named], config.task)
        told = query.told_profile(columns, data.settings.min_rows).variables.values()
        yield "To compare the sites: those counts and means, unmerged but without small cells, and"
        for variable in (each for each in told if each.counts is None and each.filled != 0):
            quartiles = ", ".join(
                "withheld" if np.isnan(q) else f"{q:.4g}" for q in variable.quartiles
            )
            yield f"  the quartiles of {printable(variable.title)}: {quartiles}"
        yield "  the values of a column that has six or fewer, and the rows with codes such as -999"
    elif not own.policy.max_epsilon:
        yield "The columns that it seems to write differently, if any, and their rules"
    found = own_findings(columns, config.egress, data.settings.min_rows, {})
    if found := unaccepted(found, getattr(config.task, "accept", [])):
        name = own.name or str(own.client)
        yield "Mend these first:\n" + as_text([f.model_copy(update={"site": name}) for f in found])


def _cells(counts: np.ndarray, least: int) -> str:
    hidden = with_complements(is_small(counts, least), counts / least)
    return f"[{', '.join(np.where(hidden, 'withheld', counts.astype(str)))}]"


def _updates(data: Data, config: Config) -> Iterator[str]:
    strategy, egress = find_strategy(config)[0], config.egress
    layout = Trainer.for_run(config.training, data.signature, "cpu").layout
    size = groups_of(strategy.parameter_groups, config.local.own_buffers, layout).shared.size()
    how = {"exact": "", "clipped": ", clipped", "noised": ", from noisy steps"}[egress.updates]
    if egress.is_masked:
        how += ", masked"
    sent = [*strategy.sends, *(["training loss", "count of examples"] if egress.sums else [])]
    yield f"In each round{how}: {', '.join(sent)}"
    yield f"  An update has {size:,} values, or more if other sites add labels or categories"
    if asks(strategy):
        yield "The sums that the strategy asks for"


def _all(names: Sequence[str]) -> str:
    return printable(listed(names, len(names)))
