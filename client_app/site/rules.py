"""Every rule by which a site checks a message against its policy.

To add one, give `Policy` a field if it needs one, and write a function under `@rule`. It yields a
reason for each fault. The reason goes to the server, so it must not quote the data.
"""

from collections.abc import Callable, Iterator

from client_app.site.budget import overspending
from client_app.site.policy import Policy, RefusedError
from client_app.site.request import Request
from conf import schema
from conf.validation import listed
from task.data.signature import key

Reasons = Iterator[str]
Rule = Callable[[Policy, Request], Reasons]
_RULES: list[tuple[str, Rule]] = []


def enforce(policy: Policy, request: Request) -> None:
    """Raise for the first rule that `request` breaks."""
    for name, faults in _RULES:
        for reason in faults(policy, request):
            raise RefusedError(name, reason)


def rule(name: str) -> Callable[[Rule], None]:
    """Rules apply in the order of this file. Those named `policy.KEY` follow that key."""
    return lambda faults: _RULES.append((name, faults))


def _outside(titles: list[str | None], allowed: list[str] | None) -> str:
    known = {*map(key, allowed or ())}
    return "" if allowed is None else listed([t for t in titles if t and key(t) not in known])


# These look only at the message. Nothing has been imported, read or downloaded yet.


@rule("policy.modules")
def _named_modules(policy: Policy, request: Request) -> Reasons:
    for setting, target in request.code.unlisted(policy.modules):
        yield f"{setting}={target} is neither Undrift's nor listed"


@rule("own paths")
def _paths(policy: Policy, request: Request) -> Reasons:
    task = request.config.task
    is_built_in = isinstance(task, schema.Digits | schema.Regression | schema.CustomTask)
    if not request.node.data and (task.path or request.config.site_files or not is_built_in):
        yield "its node.toml names no data, and the server may not choose any"
    for setting in request.code.arguments_like_paths(request.folder):
        yield f"{setting} looks like a path, and the server may not choose one"


@rule("policy.pretrained")
def _pretrained(policy: Policy, request: Request) -> Reasons:
    for setting, name in request.code.downloads(request.node):
        if name not in policy.pretrained:
            yield f"{setting}={name} is neither a default of Undrift's nor listed"


@rule("no attacks")
def _attack(policy: Policy, request: Request) -> Reasons:
    if request.config.attack.name != "none" or request.flips_labels:
        yield "an attack, such as flipping labels, is for simulations"


@rule("policy.secure_aggregation")
def _masking_floor(policy: Policy, request: Request) -> Reasons:
    if policy.secure_aggregation:
        if not request.config.egress.is_masked:
            yield "the run must set privacy.secure_aggregation=true"
        yield from request.masking.unknown_peers(request.folder)


@rule("policy.min_noise")
def _noise_floor(policy: Policy, request: Request) -> Reasons:
    if policy.min_noise and (request.config.privacy.noise or 0) < policy.min_noise:
        yield f"the run must set privacy.noise to {policy.min_noise:g} or more"


@rule("policy.max_epsilon")
def _record_floor(policy: Policy, request: Request) -> Reasons:
    if policy.max_epsilon and not request.config.egress.has_ledger:
        yield "the run must set privacy.unit=record and privacy.epsilon"


@rule("sound masking")
def _masking(policy: Policy, request: Request) -> Reasons:
    yield from request.masking.weaknesses()


@rule("policy.columns")
def _layout(policy: Policy, request: Request) -> Reasons:
    """Other names for the columns would get round the lists, and no line ends would make the
    whole file a column's name."""
    task = request.config.task
    if policy.limits_columns and not isinstance(task, schema.OwnFiles):
        yield f"task={task.name} has no named columns to check against the policy"
    if policy.limits_columns and isinstance(task, schema.Generate) and not _learnt(task):
        yield "the run must name its columns, with task.text, task.response or task.messages"
    if policy.limits_columns or policy.columns:
        given = getattr(task, "columns", None)
        if [*map(key, given or ())] != [*map(key, policy.columns or ())]:
            names = f"[{','.join(policy.columns)}]" if policy.columns else "null"
            yield f"task.columns must be {names}"
    encoding = getattr(task, "encoding", None)
    if encoding and b"a,\n".decode(encoding, "replace") != "a,\n":
        yield f"task.encoding={encoding} does not read ASCII as ASCII"


@rule("policy.labels")
def _labels(policy: Policy, request: Request) -> Reasons:
    if title := _outside(_learnt(request.config.task), policy.labels):
        yield f"the column {title} may not be a label"


def _learnt(task: schema.Task) -> list[str | None]:
    if isinstance(task, schema.Generate):
        return [*filter(None, [*(task.text or ()), task.response, task.messages])]
    return [*task.labels] if isinstance(task, schema.OwnFiles) else []


@rule("policy.features")
def _named_features(policy: Policy, request: Request) -> Reasons:
    task = request.config.task
    lists = ("text", "prompt", "features", "categories")
    named = [title for setting in lists for title in getattr(task, setting, None) or ()]
    named += [getattr(task, setting, None) for setting in ("image", "messages")]
    if titles := _outside(named, policy.features):
        yield f"these columns may not be features: {titles}"


@rule("policy.split_by")
def _splitting(policy: Policy, request: Request) -> Reasons:
    task = request.config.task
    named = [getattr(task, "group", None), getattr(task, "time", None), request.config.site_column]
    if policy.features is not None and (
        titles := _outside(named, policy.features + policy.split_by)
    ):
        yield f"these columns may not decide which rows are held out: {titles}"


@rule("same run")
def _same_run(policy: Policy, request: Request) -> Reasons:
    yield from request.changes()


# This imports the modules that are allowed.


@rule("policy.modules")
def _found_modules(policy: Policy, request: Request) -> Reasons:
    for setting, target in request.code.defined_elsewhere(policy.modules):
        yield f"{setting}={target} is not defined in a listed module"


# These read the site's data, once in a run.


@rule("policy.features")
def _read_features(policy: Policy, request: Request) -> Reasons:
    if titles := _outside([*request.cell_counts.features], policy.features):
        yield f"these columns may not be features, so add them to task.ignore: {titles}"


@rule("policy.split_by")
def _splitting_by_id(policy: Policy, request: Request) -> Reasons:
    if policy.features is not None and request.cell_counts.has_repeated_ids:
        named = [getattr(request.config.task, "id", None)]
        if title := _outside(named, policy.features + policy.split_by):
            yield f"task.id={title} repeats, and may not decide which rows are held out"


@rule("policy.min_rows")
def _rows(policy: Policy, request: Request) -> Reasons:
    for what, rows in request.rows_behind().items():
        if 0 < rows < policy.min_rows:
            yield f"fewer than {policy.min_rows} rows are behind {what}"


@rule("policy.max_epsilon")
def _lifetime_budget(policy: Policy, request: Request) -> Reasons:
    """The ledger has the last word on each release. This refuses a run that could not finish."""
    if policy.max_epsilon:
        yield from overspending(request)
