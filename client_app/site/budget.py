"""Whether what a run still has to do fits in the site's lifetime budget."""

from collections.abc import Iterator

from client_app.site.request import Request
from strategies.privacy.accountant import Releases
from strategies.privacy.terms import Terms, has_noised_scores
from task.objectives.lookup import objective_kind


def overspending(request: Request) -> Iterator[str]:
    ledger, config = request.node.ledger, request.config
    if not (ledger and request.data and request.kind in ("join", "update")):
        return
    what, rounds = "another round", 1
    if request.kind == "join":
        done = max((entry.round for entry in ledger.entries(request.run_id)), default=0)
        what, rounds = "the run", max(0, config.rounds - done)
        if config.privacy.epsilon:
            rounds = min(rounds, max(0, (config.privacy.planned_rounds or 1) - done))
        if config.privacy.max_epsilon:  # it may end at any round
            rounds = min(rounds, 1)
    if rounds and (reason := ledger.shortfall(planned(request, rounds))):
        yield f"{what} {reason}"


def planned(request: Request, rounds: int) -> list[Releases]:
    """Return the steps of these rounds. Scores that do not fit are left out instead."""
    config = request.config
    has_scores = has_noised_scores(config.privacy, objective_kind(config.task), is_real=True)
    rows = request.data.split_sizes[0] if request.data else 0
    terms = Terms.of(config.privacy, config.local, rows, has_scores)
    return terms.releases(rounds * terms.round_steps)
