"""The runtime's own keys in messages and stored state. An algorithm may use any other."""

PREFIX = "undrift."

# In an instruction.
ROUND = f"{PREFIX}round"
VERSION = f"{PREFIX}state"
"""The round whose stored state the client must start from."""
WORK = f"{PREFIX}work"
IS_NEW = f"{PREFIX}is new"
QUERY = f"{PREFIX}query"
"""The class of the query, as `MODULE:NAME`."""
MASKING_WEIGHT, MASKING_RANGE = f"{PREFIX}weight", f"{PREFIX}range"

# In a report.
LOSS, EXAMPLES = f"{PREFIX}loss", f"{PREFIX}examples"
STEPS = f"{PREFIX}steps"
"""The noisy steps in a site's ledger for this run, among the reply's metrics."""
MASKED = f"{PREFIX}masked"
"""The whole report as one vector, which travels bare so that SecAgg+ can mask it."""
