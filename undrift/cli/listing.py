"""`undrift list`: the choices of each group. It imports nothing slow."""

import textwrap

from conf.groups import GROUPS, own_choices, shipped
from conf.purposes import PURPOSES


def list_choices() -> str:
    lines = []
    for group in (*GROUPS, "experiment", "study", "candidates"):
        names = [*shipped(group), *(f"{name}(yours)" for name in own_choices(group))]
        lines.append(
            textwrap.fill(
                " ".join(names), 100, initial_indent=f"{group:<12}", subsequent_indent=" " * 12
            )
        )
    lines += ["", "Strategies, by the problem that they address:"]
    for purpose, strategies in PURPOSES.items():
        first, rest = f"  {purpose:<34}", " " * 36
        lines.append(textwrap.fill(strategies, 100, initial_indent=first, subsequent_indent=rest))
    return "\n".join(lines)
