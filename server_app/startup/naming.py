"""Under secure aggregation, learn the sites' labels and categories from one masked sum."""

from collections.abc import Mapping

from flwr.serverapp import Grid

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants
from strategies.queries.names import Names
from strategies.runtime.composition import refuse_too_few_to_mask
from strategies.transport import sketch
from strategies.transport.protocol import Introduction
from strategies.transport.wire import MalformedError
from task.data.names import with_names


def with_masked_names(
    grid: Grid,
    config: Config,
    participants: Participants,
    run_id: str,
    nodes: Mapping[int, Introduction],
) -> Participants:
    refuse_too_few_to_mask(len(nodes))
    federation = Federation(grid, config, participants, run_id, awaits_names=True)
    federation.admit(nodes)
    width = sketch.LEAST_WIDTH
    while True:
        sums = federation.sum(Names(width=width))["names"]
        try:
            if (holders := sketch.read_sketch(sums)) is not None:
                signature = with_names(participants.signature, holders, len(nodes))
                return participants.model_copy(update={"signature": signature})
        except (MalformedError, ValueError):
            raise RunFailedError("a site's masked labels or categories are unreadable") from None
        if width == sketch.MOST_WIDTH:
            raise BadInputError(
                "the sites' labels and categories are too many to mask, or one site's are "
                "unreadable; use task.schema"
            )
        width = sketch.next_width(sums)
