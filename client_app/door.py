"""The one handler of every query."""

import functools

from flwr.common import EvaluateIns, parameters_to_ndarrays

from strategies.base.client import Client
from strategies.parts import refit
from strategies.privacy import scores
from strategies.queries import answers as queries
from strategies.runtime.client_runtime import open_message
from strategies.runtime.self_scoring import score_self
from strategies.transport import keys
from task.files import Arrays
from task.models.weights import Weights


def answer_of(client: Client, query: EvaluateIns) -> Arrays:
    context, config = client.context, query.config
    instructions = open_message(client, parameters_to_ndarrays(query.parameters), config)
    if (question := str(config[keys.QUERY])) == queries.SCORES:
        answer = score_self(client, instructions, config)
    elif question == queries.NOISED_SCORES:
        context.start = Weights.from_sections(client.received)
        answer = scores.answer(context, client.turn.round, instructions)
    else:
        context.start = context.with_kept(Weights.from_sections(client.received))
        is_ours = question in refit.QUESTIONS and context.config.refit.name != "none"
        respond = functools.partial(refit.answer, context) if is_ours else client.answer
        answer = dict(respond(question, instructions))
    return queries.sections_of(queries.as_result(answer))
