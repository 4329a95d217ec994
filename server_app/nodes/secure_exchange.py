"""A round's fit messages through Flower's SecAgg+ workflow, which returns only their mean."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.common import FitIns, FitRes, bytes_to_ndarray, ndarray_to_bytes
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.server import LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey

from conf.errors import RunFailedError
from server_app.nodes.federation import Absences, Federation
from server_app.observers.console import muted
from strategies.parts.composition import FEWEST_MASKED
from strategies.transport import keys
from strategies.transport.limbs import MODULUS_BITS
from strategies.transport.wire import record_bytes

MOST_SHARES = 11
"""Past this many clients, each shares its keys with ten neighbours instead of everyone."""


class SecureExchange:
    """Stands in for both the Grid and the Strategy of one SecAgg+ run."""

    def __init__(self, federation: Federation, values: int, lost: Collection[int]) -> None:
        """`values` is the length of a masked vector, and the replies of `lost` never arrive."""
        self._federation, self._lost = federation, lost
        self._blanks = [ndarray_to_bytes(np.zeros(size, np.int64)) for size in (1, values)]
        self._headers = [blank[: -bytes_to_ndarray(blank).nbytes] for blank in self._blanks]
        self.results: list[tuple[ClientProxy, FitRes]] = []
        self.absences: Absences = {}
        self.bytes_up = self.bytes_down = 0

    def run(self, server_round: int, instructions: Sequence[tuple[ClientProxy, FitIns]]) -> None:
        count = len(instructions)
        self._clients = {proxy.node_id: proxy.cid for proxy, _ in instructions}
        if count < FEWEST_MASKED:
            return
        shares = min(count, MOST_SHARES)
        workflow = SecAggPlusWorkflow(
            shares,
            shares // 2 + 1,
            max_weight=float(max(int(ins.config[keys.MASKING_WEIGHT]) for _, ins in instructions)),
            clipping_range=float(instructions[0][1].config[keys.MASKING_RANGE]),
            quantization_range=2 ** (MODULUS_BITS - count.bit_length()),  # the sum cannot wrap
            modulus_range=2**MODULUS_BITS,
        )
        state = RecordDict()
        state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: server_round})
        state[MAIN_PARAMS_RECORD] = ArrayRecord()
        strategy = SimpleNamespace(configure_fit=lambda *_: instructions, aggregate_fit=self._keep)
        context = LegacyContext(
            Context(0, 0, {}, state, {}), None, cast(Any, strategy), self._federation
        )
        try:
            with muted("flwr"):
                workflow(cast(Any, self), context)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise RunFailedError(f"secure aggregation met an unreadable reply: {error!r}") from None
        if not self.results:
            halted = "too few clients stayed for secure aggregation"
            self.absences = dict.fromkeys(map(int, self._clients.values()), halted) | self.absences

    def send_and_receive(self, messages: Sequence[Message], timeout: None) -> list[Message]:
        asked = {self._clients[m.metadata.dst_node_id]: m for m in messages}
        is_masking = any(
            _stage(m.content)[Key.STAGE] == Stage.COLLECT_MASKED_VECTORS for m in messages
        )
        contents = {cid: RecordDict(dict(message.content)) for cid, message in asked.items()}
        for content in contents.values():  # Flower shares one record, and its mod edits it
            content[RECORD_KEY_CONFIGS] = ConfigRecord(dict(_stage(content)), False)
        self.bytes_down += sum(map(record_bytes, contents.values()))
        answers, absences = self._federation.ask(contents, MessageType.TRAIN, lambda answer: answer)
        self.absences |= absences
        replies = []
        for proxy, answer in answers:
            if is_masking and int(proxy.cid) in self._lost:
                continue
            self.bytes_up += record_bytes(answer)
            if is_masking and not self._is_sound(answer):
                self.absences[int(proxy.cid)] = "its masked reply is unreadable"
            else:
                replies.append(Message(answer, reply_to=asked[proxy.cid]))
        return replies

    def _is_sound(self, answer: RecordDict) -> bool:
        """Compare .npy headers, since loading by one would allocate whatever size it claims."""
        masked = _stage(answer).get(Key.MASKED_PARAMETERS) if RECORD_KEY_CONFIGS in answer else None
        if not isinstance(masked, list) or len(masked) != len(self._blanks):
            return False
        return all(
            isinstance(given, bytes) and len(given) == len(blank) and given.startswith(header)
            for given, blank, header in zip(masked, self._blanks, self._headers, strict=True)
        )

    def _keep(self, _: int, results: Any, failures: Any) -> tuple[None, dict[str, Any]]:
        self.results = results
        return None, {}


def _stage(content: RecordDict) -> ConfigRecord:
    return content.config_records[RECORD_KEY_CONFIGS]
