"""A round's fit messages through Flower's SecAgg+ workflow, which returns only their mean."""

import contextlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.common import FitIns, FitRes, bytes_to_ndarray, ndarray_to_bytes
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from conf.errors import RunFailedError
from server_app.muting import muted
from server_app.nodes.messenger import MOST_RESENDS, Absences, Messenger
from strategies.privacy.masking import FEWEST_MASKED, use_strong_masks
from strategies.transport import keys
from strategies.transport.fixed_point import MODULUS_BITS
from strategies.transport.flower import (
    MAIN_CONFIGS_RECORD,
    MAIN_PARAMS_RECORD,
    RECORD_KEY_CONFIGS,
    ClientProxy,
    Key,
    Stage,
    WorkflowKey,
)
from strategies.transport.protocol import KEYS_LOST
from strategies.transport.wire import record_bytes

MOST_SHARES = 11
"""Past this many clients, each shares its keys with ten neighbours instead of everyone."""
STAGES = Stage.all()

Instructions = Sequence[tuple[ClientProxy, FitIns]]


class _BrokenOffError(Exception):
    """Flower's workflow cannot go on with these clients, or must not."""


class SecureExchange:
    """Stands in for both the Grid and the Strategy of one SecAgg+ run."""

    def __init__(
        self,
        federation: Messenger,
        values: int,
        fewest: int,
        lost: Mapping[int, int] | None = None,
    ) -> None:
        """`values` is the length of a masked vector, and no sum of under `fewest` is unmasked.

        Each client in `lost` is simulated to fall silent from that one of the `STAGES` on.
        """
        self._federation, self._lost = federation, lost or {}
        self._fewest, self._repeats = max(fewest, FEWEST_MASKED), MOST_RESENDS
        self._blanks = [ndarray_to_bytes(np.zeros(size, np.int64)) for size in (1, values)]
        self._headers = [blank[: -bytes_to_ndarray(blank).nbytes] for blank in self._blanks]
        self.results: list[tuple[ClientProxy, FitRes]] = []
        self.absences: Absences = {}
        self.bytes_up = self.bytes_down = 0

    def run(self, server_round: int, instructions: Instructions) -> None:
        """Afterwards `absences` has those who fell silent too early to be in the sum."""
        # Both stay as they are, so that the sum is rounded alike whenever a client leaves.
        levels = 2 ** (MODULUS_BITS - len(instructions).bit_length())  # the sum cannot wrap
        heaviest = max((int(ins.config[keys.MASKING_WEIGHT]) for _, ins in instructions), default=1)
        while len(instructions) >= FEWEST_MASKED:
            with contextlib.suppress(_BrokenOffError):
                self._attempt(server_round, instructions, levels, heaviest)
            if self._stage == Stage.UNMASK:
                break  # secrets are given up for this sum, and a second could be taken from it
            if returned := self._returned():
                self._repeats -= 1
                self.absences = {c: why for c, why in self.absences.items() if c not in returned}
            present = self._federation.all()
            stayed = [
                (present[proxy.cid], instruction)
                for proxy, instruction in instructions
                if proxy.cid in present and int(proxy.cid) not in self.absences
            ]
            if len(stayed) < self._fewest or not (returned or len(stayed) < len(instructions)):
                break
            instructions = stayed
        for proxy, _ in self.results:
            self.absences.pop(int(proxy.cid), None)

    def _returned(self) -> list[int]:
        """Return the sites that restarted in this attempt, if another may be made for them."""
        return [c for c, why in self.absences.items() if why == KEYS_LOST and self._repeats]

    def _attempt(
        self, server_round: int, instructions: Instructions, levels: int, heaviest: int
    ) -> None:
        self._clients = {proxy.node_id: proxy.cid for proxy, _ in instructions}
        self._stage, self._shares = Stage.SETUP, min(len(instructions), MOST_SHARES)
        use_strong_masks(SecAggPlusWorkflow)
        workflow = SecAggPlusWorkflow(
            self._shares,
            self._shares // 2 + 1,
            max_weight=float(heaviest),
            clipping_range=float(instructions[0][1].config[keys.MASKING_RANGE]),
            quantization_range=levels,
            modulus_range=2**MODULUS_BITS,
        )
        state = RecordDict()
        state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: server_round})
        state[MAIN_PARAMS_RECORD] = ArrayRecord()
        strategy = SimpleNamespace(configure_fit=lambda *_: instructions, aggregate_fit=self._keep)
        context = LegacyContext(
            Context(0, 0, {}, state, {}), None, cast(Any, strategy), cast(Any, self._federation)
        )
        try:
            with muted("flwr"):
                workflow(cast(Any, self), context)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise RunFailedError(f"secure aggregation met an unreadable reply: {error!r}") from None

    def send_and_receive(self, messages: Sequence[Message], timeout: None) -> list[Message]:
        asked = {self._clients[m.metadata.dst_node_id]: m for m in messages}
        self._stage = str(_stage(messages[0].content)[Key.STAGE])
        is_masking = self._stage == Stage.COLLECT_MASKED_VECTORS
        contents = {cid: RecordDict(dict(message.content)) for cid, message in asked.items()}
        for content in contents.values():  # Flower shares one record, and its mod edits it
            content[RECORD_KEY_CONFIGS] = ConfigRecord(dict(_stage(content)), False)
        self.bytes_down += sum(map(record_bytes, contents.values()))
        answers, absences = self._federation.ask(contents, MessageType.TRAIN, lambda answer: answer)
        self.absences |= absences
        replies, silent = [], self._silent([int(proxy.cid) for proxy, _ in answers])
        self.absences |= dict.fromkeys(silent, "simulated")
        for proxy, answer in answers:
            if int(proxy.cid) in silent:
                continue
            self.bytes_up += record_bytes(answer)
            if is_masking and not self._is_sound(answer):
                self.absences[int(proxy.cid)] = "its masked reply is unreadable"
            else:
                replies.append(Message(answer, reply_to=asked[proxy.cid]))
        # Flower asks later for the secrets of a client that left before it had shared any.
        needed = self._fewest if is_masking else len(asked)
        if self._stage != Stage.UNMASK and (len(replies) < needed or self._returned()):
            raise _BrokenOffError
        return replies

    def _silent(self, clients: Sequence[int]) -> list[int]:
        if self._stage != Stage.UNMASK:
            reached = STAGES.index(self._stage)
            return [c for c in clients if c in self._lost and self._lost[c] <= reached]
        # A dropout this late is in the sum all the same. It strikes if the majority can spare it.
        left = self._shares - (len(self._clients) - len(clients)) - 1
        return [*clients[-1:]] if self._lost and 2 * left > self._shares else []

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
