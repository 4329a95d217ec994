"""A comparison's answer in words, and what to do next."""

from collections.abc import Sequence

from conf.validation import counted
from task.left_out import UNNAMED, worded_sites
from undrift.report.commands import command, to_settle
from undrift.report.findings import Method, Problem
from undrift.report.units import listed, ratio, title
from undrift.statistics.gains import PairedTest
from undrift.statistics.intervals import ERROR_RATE

NAMED = 3


def answer(problem: Problem) -> str:
    scored = [method for method in problem.methods if problem.metric in method.scores]
    troubled = [method for method in problem.methods if method.unfinished]
    trouble = "".join(
        f" {method.label} did not complete on {len(method.unfinished)} of {len(method.runs)} seeds."
        for method in troubled[:NAMED]
    )
    if len(troubled) > NAMED:
        trouble += f" Nor did {len(troubled) - NAMED} others."
    if not scored:
        return f"No run has a {title(problem.metric)} to compare.{trouble}"
    verdict = _verdict(problem, scored[0], scored[1:]) + _against_constant(problem)
    return verdict + _against_alone(problem, scored) + _whom_left_out(problem) + trouble


def _whom_left_out(problem: Problem) -> str:
    name = problem.metric.removeprefix("test_").removeprefix("personal_")
    name = problem.run_metric if name == "worst_tenth" else name
    each = [
        (run.summary.get("left_out") or {}).get(name, [])
        for method in problem.methods
        for run in method.runs
    ]
    if not any(each):
        return ""
    named = sorted({site for sites in each for site in sites} - {UNNAMED})
    sites = worded_sites(max([named, *each], key=len))
    runs = "" if all(each) else " in some runs"
    return f" This score leaves out {sites}{runs}, for too few test rows in all or of one class."


def next_command(problem: Problem) -> str:
    best, *rest = problem.methods
    if problem.metric not in best.scores:
        return ""
    rivals = [method for method in rest if _lead(problem, method) <= 0]
    run = next(run for run in best.runs if run.is_complete)
    if (rivals or not rest) and run.config.rounds and not run.is_deployed:
        configs = [method.runs[0].config for method in (best, *rivals[: NAMED - 1])]
        return to_settle(configs, len(best.seeds))
    if not run.summary.get("has_own_models"):
        return command("predict", run.path, "FILE")
    if run.is_deployed:  # whose clients' models are at the sites
        return ""
    client = next(client for client, rows in run.participants.rows().items() if rows)
    return command("predict", run.path, "FILE", "--client", client)


def _lead(problem: Problem, other: Method) -> float:
    """Return the first method's lead over `other` if it is significant, or else 0."""
    test = problem.test(problem.methods[0], other)
    return problem.sign * test.difference.mean if test and test.p_corrected < ERROR_RATE else 0


def _verdict(problem: Problem, best: Method, rest: Sequence[Method]) -> str:
    metric, unit = problem.metric, problem.unit()
    score = f"{title(metric)} {unit.amount(best.scores[metric].mean)}"

    def scored(methods: Sequence[Method], last: str = "or") -> str:
        return listed([f"{m.label} ({unit.amount(m.scores[metric].mean)})" for m in methods], last)

    if not rest:
        seeds = counted(len(best.seeds), "seed")
        return f"{best.label} has {score} over {seeds}, and nothing to be compared with."
    tests = {m.label: test for m in rest if (test := problem.test(best, m))}
    untested = [method for method in rest if method.label not in tests]
    if not tests:
        return (
            f"{best.label} scored best, with {score}, but its lead over {scored(rest, 'and')} is "
            "not tested: they share fewer than two seeds, and one seed cannot tell them apart."
        )
    if ahead := [method for method in rest if _lead(problem, method) < 0]:
        return f"{best.label} has {score}, and loses to {scored(ahead)} on the seeds in common."
    beaten = [method for method in rest if _lead(problem, method) > 0]
    tied = [method for method in rest if method.label in tests and not _lead(problem, method)]
    words = [f"{best.label} {'scored' if untested else 'is'} best, with {score}."]
    if tied:
        seeds = counted((test := tests[tied[0].label]).difference.count, "seed")
        words = [f"These {seeds} cannot tell {best.label} ({score}) apart from {scored(tied)}."]
        words.append(f"Its gain over {tied[0].label} is {_gap(problem, tied[0], test)}.")
    if beaten:
        words.append(
            f"It leads {beaten[0].label} by {_gap(problem, beaten[0], tests[beaten[0].label])}."
        )
    if untested:
        words.append(
            f"Against {scored(untested, 'and')} it is not tested, for lack of two shared seeds."
        )
    return " ".join(words)


def _gap(problem: Problem, other: Method, test: PairedTest) -> str:
    best, unit, gap = problem.methods[0], problem.unit(), test.difference
    low, high = sorted(problem.sign * bound for bound in (gap.low, gap.high))
    traffic = [method.costs["bytes_up"] + method.costs["bytes_down"] for method in (best, other)]
    seconds = [method.costs["seconds"] for method in (best, other)]
    wins = test.lower if problem.is_lower_better else test.higher
    return (
        f"{unit.number(problem.sign * gap.mean)}{unit.points} (95% interval "
        f"{unit.interval(low, high)}, p = {test.p_corrected:.2g}), winning on {wins} of "
        f"{gap.count} seeds, for {ratio(*traffic)} bytes and {ratio(*seconds)} time"
    )


def _against_alone(problem: Problem, scored: Sequence[Method]) -> str:
    if method := next((method for method in scored if method.client_gains), None):
        gains = [gain for each in method.client_gains.values() for gain in each.values()]
        better, worse = (sum(sign * gain > 0 for gain in gains) / len(gains) for sign in (1, -1))
        return (
            f" Against training alone, {better:.0%} of clients do better with {method.name}, "
            f"and {worse:.0%} worse."
        )
    has_local = any(m.runs[0].settings["strategy.name"] == "local" for m in problem.methods)
    if problem.metric.startswith("personal") and not has_local:
        return " To see which clients gain over training alone, add the strategy local."
    return ""


def _against_constant(problem: Problem) -> str:
    best, key = problem.methods[0], problem.metric.replace("personal_", "test_")
    if key not in problem.constant or key not in best.scores:
        return ""
    score, amount = problem.constant[key].mean, problem.unit(key).amount
    if problem.sign * (best.scores[key].mean - score) > 0:
        return f" A constant predictor has {title(key)} {amount(score)}."
    return f" It does not beat a constant predictor, which has {title(key)} {amount(score)}."
