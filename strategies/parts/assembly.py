"""Turn a run's settings into its chain of parts."""

from collections.abc import Callable, Mapping

from conf import schema
from strategies.base.aggregator import Aggregator
from strategies.base.replies import Role
from strategies.parts.attacks import Forgery, LabelFlip, draw_attackers
from strategies.parts.chain import Chain, Part
from strategies.parts.codecs import Compression
from strategies.parts.masking import Masking
from strategies.parts.noise import ClippedAndNoised, Withholding
from strategies.parts.pooling import Pooling
from strategies.parts.round_metrics import RoundMetrics
from strategies.parts.server_opt import ServerOptimiser
from strategies.parts.sharing import Sharing
from strategies.privacy.client_level import Mechanism
from task.models.groups import Groups
from task.models.weights import Weights
from task.training.schedule import step_count


def assemble(
    config: schema.Config,
    roles: Mapping[str, Role],
    groups: Groups,
    initial: Weights,
    *,
    rows: Mapping[int, int] | None = None,
    weights: Mapping[int, int] | None = None,
    aggregator: Aggregator | None = None,
    mechanism: Mechanism | None = None,
    update_size: Callable[[], int] = int,
) -> Chain:
    """The keywords are the server's: each training client's rows and weight, and how it pools."""
    privacy, attack, local, weights = config.privacy, config.attack, config.local, weights or {}
    attackers = draw_attackers(attack, config.seed, list(weights)) if weights else set()
    egress = config.egress
    parts: list[Part] = [ServerOptimiser(config.server_opt)]
    if groups.kept or groups.frozen:
        parts.append(Sharing(groups.shared, roles, initial))
    if egress.updates == "clipped":
        size = groups.shared.size if groups.shared.size() < len(initial.trainable) else update_size
        parts.append(ClippedAndNoised(privacy.clip, size, mechanism))
    else:
        if aggregator and config.is_robust:
            parts.append(Pooling(aggregator, roles))
        metrics = RoundMetrics(attackers, has_drift="update" in roles and egress.is_unrestricted)
        parts.append(metrics if egress.sums else Withholding())
    if isinstance(attack, schema.UpdateAttack):
        parts.append(Forgery(attack, attackers, roles, config.seed))
    elif isinstance(attack, schema.LabelFlip):
        parts.append(LabelFlip(attackers))
    if not isinstance(config.codec, schema.Off):
        parts.append(Compression(config.codec, roles, config.seed))
    if egress.is_masked:
        steps = [step_count(local, (rows or {})[c]) / weight for c, weight in weights.items()]
        most = max(steps, default=0) * local.batch_size * local.accumulate
        parts.append(Masking(privacy, roles, local.lr, config.seed, weights, most))
    return Chain(parts)
