"""Have the sites join a survey: a run with no model, which only asks about their rows."""

import secrets

from flwr.serverapp import Grid

from conf.errors import BadInputError
from conf.schema import Config, Form
from server_app.nodes.discovery import discover, taking_part
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants, agree_participants
from server_app.startup.findings import refuse_differences, refuse_own_findings
from server_app.startup.naming import with_masked_names
from server_app.startup.statistics import with_folding_settled
from strategies.transport.protocol import DataSummary
from task.data.public import with_schema


def set_up_survey(
    grid: Grid, config: Config, announced: int, is_agreed: bool
) -> tuple[Federation, Participants, dict[int, DataSummary]]:
    """Also return what each site told of itself. Unless `is_agreed`, they need not fit together."""
    nodes = discover(grid, config, announced)
    config, nodes = config.model_copy(update={"clients": len(nodes)}), taking_part(nodes)
    for node in nodes.values():
        if not node.data:
            raise BadInputError(f"{node.who}: its node config names no data")
    run_id = secrets.token_hex(8)
    if is_agreed:
        refuse_differences(grid, config, run_id, nodes)
    participants = agree_participants([*nodes.values()], must_fit=is_agreed)
    if is_agreed:
        signature = with_schema(participants.signature, config.data)
        participants = participants.model_copy(update={"signature": signature})
        if config.egress.names is Form.MASKED:
            participants = with_masked_names(grid, config, participants, run_id, nodes)
    federation = Federation(
        grid, config, participants, run_id, survey="agreed" if is_agreed else "own"
    )
    federation.admit(nodes)
    if is_agreed and config.egress.sums:
        participants = with_folding_settled(participants, federation, nodes)
    if is_agreed:
        refuse_own_findings(federation, config, participants, nodes.values())
    return federation, participants, {n.client: n.data for n in nodes.values() if n.data}
