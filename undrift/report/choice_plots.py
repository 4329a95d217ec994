"""A choice's plots, from choice.json."""

from undrift.report.decision import Choice, called
from undrift.report.drawing import (
    PlotMenu,
    against_epsilon,
    figure,
    gains,
    learning_lines,
    objective_curves,
    plot_menu,
    short,
)
from undrift.report.history import ending
from undrift.report.units import Unit, title


def gain_rows(choice: Choice) -> dict[str, Choice]:
    """The winner against each other method. A constant that is far behind would dwarf the rest."""
    return {
        called(name): method
        for name, method in choice["methods"].items()
        if name != choice["winner"]["name"] and (name, method["verdict"]) != ("constant", "better")
    }


def decision_plots(choice: Choice) -> list[PlotMenu]:
    unit, winner, margin = Unit(choice["metric"]), choice["winner"]["name"], choice["margin"]
    x, sites, others = f"gain in {title(unit.key)}", choice["sites"], gain_rows(choice)
    note = (
        f"{winner} against training alone, on the same test rows. Each bar is a 95% interval that "
        "includes the chance in those few rows. One that crosses zero is grey."
    )
    if not choice["has_real_sites"]:
        note += " Simulated clients differ from split to split, so these are those of the first."
    by_site = plot_menu(
        f"What each {'site' if choice['has_real_sites'] else 'client'} gains",
        note,
        {(): gains(sites, unit, x, margin)} if sites else {},
    )
    overall = plot_menu(
        f"What {winner} gains over the others",
        "Right of zero, it is the better. The shaded band is the margin: a bar that lies wholly "
        "inside it means that the two are equivalent.",
        {(): gains(others, unit, x, margin)} if others else {},
    )
    gained = by_site + overall if choice["has_real_sites"] else overall + by_site
    return gained + _privacy(choice, unit)


def _privacy(choice: Choice, unit: Unit) -> list[PlotMenu]:
    scores, methods = choice["scores"], choice["methods"]
    points = {n: [(m["epsilon"], scores[n])] for n, m in methods.items() if m.get("epsilon")}
    levels = {name: scores[name] for name in methods if name not in points}
    styles = [*map([*methods].index, points)], [*map([*methods].index, levels)]
    return against_epsilon(points, levels, unit, styles)


def choice_plots(choice: Choice) -> list[PlotMenu]:
    unit, order = Unit(choice["metric"]), [*choice["methods"]]
    traces = []
    for name, curve in choice["curves"]["learning"].items():
        rounds, scores = [r for r, _ in curve], short((s for _, s in curve), unit.factor)
        traces += learning_lines(order.index(name), name, rounds, scores, ending(rounds))
    learning = figure(traces, "round", f"validation {unit.heading}", showlegend=True)
    return objective_curves(
        choice["curves"]["test"], order, "Each tested row counts once."
    ) + plot_menu(
        "Learning",
        "Each method's best trial on the first split, as a mean over the clients' validation rows. "
        "In a round, the clients train and the server combines what they learnt. A star is a "
        "score from after the last round: after a final fit, such as refit=ridge, or of models "
        "that clients make only then.",
        {(): learning} if traces else {},
    )
