"""Server optimisers (Reddi et al., 2021), which treat a round's mean update as a gradient."""

from dataclasses import dataclass

import numpy as np

from conf import schema
from strategies.parts.chain import Part
from task.files import Arrays, State


@dataclass(frozen=True)
class ServerOptimiser(Part):
    rule: schema.ServerOpt

    name = "moments"

    def step(self, step: np.ndarray, state: State) -> np.ndarray:
        rule = self.rule
        if rule.warmup_rounds or rule.decay_rounds:
            state["steps"] = count = state.get("steps", 0) + 1
            rule = rule.model_copy(update={"lr": rule.lr * _share_of_rate(rule, count)})
        return server_step(rule, state, step)


def _share_of_rate(rule: schema.ServerOpt, count: int) -> float:
    if count <= rule.warmup_rounds:
        return count / rule.warmup_rounds
    if not rule.decay_rounds:
        return 1.0
    return max(0, rule.decay_rounds + 1 - count) / max(1, rule.decay_rounds - rule.warmup_rounds)


def server_step(rule: schema.ServerOpt, moments: Arrays, update: np.ndarray) -> np.ndarray:
    """Return the step to take, and advance `moments`. There is no bias correction."""
    first, second = (np.asarray(moments.get(name, 0.0), np.float64) for name in ("first", "second"))
    match rule:
        case schema.ServerSgd():
            return update if rule.lr == 1 else rule.lr * update
        case schema.ServerMomentum():
            moments["first"] = (step := rule.beta * first + update).astype(np.float32)
            return rule.lr * step
        case schema.ServerAdagrad():
            first, second = update, second + update**2
        case schema.ServerAdam():
            first = rule.beta1 * first + (1 - rule.beta1) * update
            gap = second - update**2
            change = gap if rule.name == "adam" else update**2 * np.sign(gap)
            second = second - (1 - rule.beta2) * change
            moments["first"] = first.astype(np.float32)
    moments["second"] = second.astype(np.float32)
    return np.asarray(rule.lr * first / (np.sqrt(second) + rule.tau))
