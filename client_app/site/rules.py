"""Every rule by which a site checks a message against its policy.

To add one, give `Policy` a field if it needs one, and write a function under `@rule`. It yields a
reason for each fault. The reason goes to the server, so it must not quote the data.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from client_app.node import rows_in_update
from client_app.policy import Policy, RefusedError, among
from client_app.site.budget import overspending
from client_app.site.request import Request
from conf import schema
from conf.validation import listed
from strategies.transport import keys
from task.data.signature import key

_ALLOW = "; its operator lists what it offers with `undrift deploy allow`"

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


def _outside(request: Request, titles: Iterable[str | None], allowed: Sequence[str]) -> str:
    rules = schema.rules_of(request.own_task)
    return listed([title for title in titles if title and not among(rules, title, allowed)])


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
    if policy.max_epsilon and request.node.data:
        # One person's value there could move every row across the split, or make an error.
        task, person = request.config.task, [*filter(None, [policy.person])]
        named_id, rules = getattr(task, "id", None), schema.rules_of(request.own_task)
        listed_id = named_id if named_id and among(rules, named_id, policy.splitters) else None
        titles = _outside(request, [getattr(task, "group", None), listed_id], person)
        if other := titles or getattr(task, "time", None) or request.config.site_column:
            yield f"only policy.person may decide which rows are held out, and not {other}"


@rule("sound masking")
def _masking(policy: Policy, request: Request) -> Reasons:
    yield from request.masking.weaknesses()


@rule("policy.tasks")
def _unnamed_columns(policy: Policy, request: Request) -> Reasons:
    task = request.config.task
    is_checked = isinstance(task, schema.OwnFiles | schema.CustomTask)  # by column, or by module
    if request.node.data and not is_checked and task.name not in policy.tasks:
        yield f"task={task.name} has no named columns, and is not listed{_ALLOW}"


@rule("policy.columns")
def _layout(policy: Policy, request: Request) -> Reasons:
    """Other names for the columns would get round the lists, and no line ends would make the
    whole file a column's name."""
    task = request.config.task
    if isinstance(task, schema.Generate) and not learnt_columns(task):
        yield "the run must name its columns, with task.text, task.response or task.messages"
    given = getattr(task, "columns", policy.columns)
    is_named = isinstance(task, schema.OwnFiles)
    if is_named and [*map(key, given or ())] != [*map(key, policy.columns or ())]:
        names = f"[{','.join(policy.columns)}]" if policy.columns else "null"
        yield f"task.columns must be {names}"
    encoding = getattr(task, "encoding", None)
    if encoding and b"a,\n".decode(encoding, "replace") != "a,\n":
        yield f"task.encoding={encoding} does not read ASCII as ASCII"


@rule("policy.labels")
def _labels(policy: Policy, request: Request) -> Reasons:
    if title := _outside(request, learnt_columns(request.config.task), policy.labels):
        advice = "" if policy.labels else _ALLOW
        yield f"the column {title} may not be a label{advice}"


def learnt_columns(task: schema.Task) -> list[str]:
    if isinstance(task, schema.Generate):
        return [*filter(None, [*(task.text or ()), task.response, task.messages])]
    return [*task.labels] if isinstance(task, schema.OwnFiles) else []


def read_columns(task: schema.Task) -> list[str]:
    """Return the features that the task cannot do without."""
    lists = ("text", "prompt", "features")
    named = [title for setting in lists for title in getattr(task, setting, None) or ()]
    return [*named, *filter(None, (getattr(task, name, None) for name in ("image", "messages")))]


@rule("policy.features")
def _named_features(policy: Policy, request: Request) -> Reasons:
    task = request.config.task
    if titles := _outside(request, read_columns(task), policy.features):
        yield f"these columns may not be features: {titles}"
    if isinstance(task, schema.Table) and not policy.features:
        yield f"no column may be a feature{_ALLOW}"


@rule("policy.split_by")
def _splitting(policy: Policy, request: Request) -> Reasons:
    if titles := _outside(request, _splitters(request), policy.splitters):
        yield f"these columns may not decide which rows are held out: {titles}"


def _splitters(request: Request) -> list[str | None]:
    task = request.config.task
    return [getattr(task, "group", None), getattr(task, "time", None), request.config.site_column]


@rule("same roles")
def _renaming(policy: Policy, request: Request) -> Reasons:
    """A column keeps its limits under another name."""
    task = request.own_task
    if not schema.rules_of(task).blocks:
        return
    rules, labels = schema.rules_of(task), {key(title) for title in learnt_columns(task) if title}
    splitters = {
        key(t) for t in [*_splitters(request), getattr(task, "id", None), policy.person] if t
    }
    features = {*map(key, policy.features)}
    if isinstance(task, schema.Table) and not labels:  # a survey reads an outcome as any column
        features |= {*map(key, policy.labels)}
    offered = {*map(key, request.node.data_settings(request.config).offered or ())}
    names = {name: name for name in offered}
    for steps in (rules.own, rules.shared):
        renamed = {key(old): key(new) for old, new in steps.rename.items()}
        names = {name: renamed.get(now, now) for name, now in names.items()}
    changed = {key(title) for steps in (rules.own, rules.shared) for title in steps.columns}
    for name, now in sorted(names.items()):
        if policy.person and name == key(policy.person) and (now != name or now in changed):
            yield f"task.harmonize may not change {name}"
        is_label = name in map(key, policy.labels)
        if now in labels and not is_label:
            yield f"the column {name} may not be a label"
        # It exists for this run only in its role, and must not slip out of that into the features.
        if name in offered - features and now not in labels | splitters:
            yield f"the column {name} may not be a feature"


@rule("same run")
def _same_run(policy: Policy, request: Request) -> Reasons:
    yield from request.changes()


# This imports the modules that are allowed.


@rule("policy.modules")
def _found_modules(policy: Policy, request: Request) -> Reasons:
    for setting, target in request.code.defined_elsewhere(policy.modules):
        yield f"{setting}={target} is not defined in a listed module"


# These read the site's data, once in a run.


@rule("policy.split_by")
def _splitting_by_id(policy: Policy, request: Request) -> Reasons:
    if request.data and request.data.raw.has_repeated_ids and not policy.person:
        named = [getattr(request.config.task, "id", None)]
        if title := _outside(request, named, policy.splitters):
            yield f"task.id={title} repeats, so the site must name it in policy.person"


@rule("policy.min_rows")
def _rows(policy: Policy, request: Request) -> Reasons:
    least, work = request.node.threshold(request.config), float(request.orders.get(keys.WORK, 1))
    if request.data and rows_in_update(request.config, request.data, work) < least:
        yield f"fewer than {least} rows are behind an update; see local.steps and local.batch_size"
    if request.node.data and not request.data and request.kind != "hello":
        yield "it has too few people to take part"


@rule("policy.max_epsilon")
def _lifetime_budget(policy: Policy, request: Request) -> Reasons:
    """The ledger has the last word on each release. This refuses a run that could not finish."""
    if policy.max_epsilon:
        yield from overspending(request)
