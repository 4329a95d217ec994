"""A comparison's answer in words."""

from collections.abc import Sequence

from undrift.report.findings import Method, Problem
from undrift.report.statistics import LEVEL, PairedTest

NAMED = 3


def is_error(metric: str) -> bool:
    return metric.endswith(
        ("rmse", "mae", "loss", "brier", "error", "distance", "epsilon", "seconds")
    )


def title(key: str) -> str:
    return key.replace("_", " ").replace("f1", "F1").replace("rmse", "RMSE")


def answer(problem: Problem) -> str:
    metric = problem.metric
    scored = [method for method in problem.methods if metric in method.scores]
    troubled = [method for method in problem.methods if method.unfinished]
    trouble = "".join(
        f" {method.label} did not complete on {len(method.unfinished)} of {len(method.runs)} seeds."
        for method in troubled[:NAMED]
    ) + f" Nor did {len(troubled) - NAMED} others." * (len(troubled) > NAMED)
    if not scored:
        return f"No run has a {title(metric)} to compare.{trouble}"
    best, *rest = scored
    score = f"{title(metric)} {_amount(metric, best.scores[metric].mean)}"
    return _verdict(problem, best, rest, score) + trouble


def _verdict(problem: Problem, best: Method, rest: Sequence[Method], score: str) -> str:
    metric, seeds = problem.metric, _seeds(len(best.seeds))
    if not rest:
        return f"{best.label} has {score} over {seeds}, and nothing to be compared with."
    tests = {test.second: test for test in problem.tests if test.first == best.label}
    if not tests:
        return (
            f"{best.label} scored best, with {score}, but no other method shares two seeds with "
            "it, and one seed cannot tell them apart."
        )
    sign = -1 if problem.is_lower_better else 1
    leads = {k: sign * t.difference.mean for k, t in tests.items() if t.p_corrected < LEVEL}
    beaten = [method for method in rest if leads.get(method.label, 0) > 0]
    ahead = [method for method in rest if leads.get(method.label, 0) < 0]
    tied = [method for method in rest if method.label not in leads]

    def scored(methods: Sequence[Method]) -> str:
        return _listed([f"{m.label} ({_amount(metric, m.scores[metric].mean)})" for m in methods])

    if ahead:
        return f"{best.label} has {score}, and loses to {scored(ahead)} on the seeds in common."
    lead = f" It leads {_lead(problem, best, beaten[0], tests)}." if beaten else ""
    if not tied:
        return f"{best.label} is best, with {score}.{lead}"
    return f"These {seeds} cannot tell {best.label} ({score}) apart from {scored(tied)}.{lead}"


def _lead(problem: Problem, best: Method, other: Method, tests: dict[str, PairedTest]) -> str:
    metric, test, sign = problem.metric, tests[other.label], -1 if problem.is_lower_better else 1
    gap = test.difference
    low, high = sorted(sign * (bound or 0) for bound in (gap.low, gap.high))
    mean, low_text, high_text = (
        f"{100 * v:.1f}" if is_share(metric) else f"{v:.3g}" for v in (sign * gap.mean, low, high)
    )
    traffic = [method.costs["bytes_up"] + method.costs["bytes_down"] for method in (best, other)]
    seconds = [method.costs["seconds"] for method in (best, other)]
    return (
        f"{other.label} by {mean}{' points' * is_share(metric)} (95% interval {low_text} to "
        f"{high_text}, p = {test.p_corrected:.2g}, {_seeds(gap.count)}), for "
        f"{_ratio(*traffic)} bytes and {_ratio(*seconds)} time"
    )


def is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "f1", "sensitivity", "specificity"))


def _amount(metric: str, value: float) -> str:
    return f"{value:.1%}" if is_share(metric) else f"{value:.3g}"


def _ratio(first: float, second: float) -> str:
    ratio = first / second if second else 1
    if 0.95 < ratio < 1.05:
        return "about the same"
    return f"{ratio:,.0f} times the" if ratio >= 10 else f"{ratio:.2g} times the"


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    names = (
        names if len(names) <= NAMED else [*names[: NAMED - 1], f"{len(names) - NAMED + 1} others"]
    )
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
