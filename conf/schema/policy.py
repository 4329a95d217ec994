"""`policy.*`: the policy of simulated sites."""

from conf.schema.common import Count, Settings

MIN_ROWS = 5


class SimulatedPolicy(Settings):
    min_rows: Count = 1
    """The fewest people who may stand behind anything that leaves a site. With 1, nothing is
    withheld."""
