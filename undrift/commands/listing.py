"""`undrift list`: the choices of each group. It imports nothing slow."""

import textwrap

from conf.groups import GROUPS, own_choices, shipped


def list_choices() -> str:
    lines = []
    for group in (*GROUPS, "experiment", "study"):
        names = [*shipped(group), *(f"{name}(yours)" for name in own_choices(group))]
        lines.append(
            textwrap.fill(
                " ".join(names), 100, initial_indent=f"{group:<12}", subsequent_indent=" " * 12
            )
        )
    return "\n".join(lines)
