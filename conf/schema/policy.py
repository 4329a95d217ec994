"""`policy.*`: the policy of sites that have none of their own."""

from conf.schema.common import Count, Settings

MIN_ROWS = 5
"""The commonest rule for small cells in health statistics."""


class RunPolicy(Settings):
    min_rows: Count = 1
    """The fewest people who may stand behind anything that leaves a site. Rows that share a
    `task.id` are one person. With 1, nothing is withheld."""
