"""A simulation's direct calls against the messages that they stand for."""

from pathlib import Path

import numpy as np
import pytest
from helpers import each_strategy, metrics_of, network_for, run_on
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import undrift
from conf.errors import RunFailedError
from strategies.transport.wire import Unpacked, from_parameters, to_parameters
from undrift.engines.local import LocalGrid, simulated_nodes

SMALL = "clients=4 fraction=0.75 rounds=2 local.steps=2"


class Messages(LocalGrid):
    """A subclass gets every instruction as a message."""


def left_by(settings, kind):
    """Return a run's records, and every file of weights or state."""
    out = Path(kind.__name__)
    summary = run_on(f"{SMALL} {settings} out={out}", kind(simulated_nodes(4)))
    records = [record | {"seconds": 0} for record in [*metrics_of(out), summary]]
    stored = [*out.glob("clients/*/round-*"), *out.glob("model.safetensors")]
    return records, {path.relative_to(out): path.read_bytes() for path in stored}


@pytest.fixture
def calls(monkeypatch):
    """The size of each cohort that was called directly."""
    sizes, call = [], LocalGrid.call
    monkeypatch.setattr(LocalGrid, "call", lambda g, c: sizes.append(len(c)) or call(g, c))
    return sizes


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=scaffold codec=topk faults.dropout=0.3 faults.stragglers=0.3",
        "strategy=fedper model=mlp attack=label_flip aggregator=median",
        "strategy=fedbuff",
    ],
)
def test_calls_leave_the_weights_figures_bytes_and_states_of_messages(settings, calls):
    by_message = left_by(settings, Messages)
    assert not calls
    assert left_by(settings, LocalGrid) == by_message
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize("strategy", each_strategy())
def test_so_they_do_for_every_strategy(strategy):
    settings = f"strategy={strategy} {network_for(strategy)} fraction=1"
    assert left_by(settings, LocalGrid) == left_by(settings, Messages)


@given(
    st.dictionaries(
        st.text("abc.", min_size=1),
        arrays(
            st.sampled_from(["f4", "f8", "i8", "u1", "?"]), array_shapes(min_dims=0, min_side=0)
        ),
    )
)
def test_unpacked_sections_are_what_packing_would_deliver(sections):
    sections = {name: array.T for name, array in sections.items()}
    packed, unpacked = to_parameters(sections), Unpacked(sections)
    assert (unpacked.size, unpacked.tensors) == (len(packed.tensors[0]), packed.tensors)
    ours, theirs = (
        [(n, a.dtype, a.shape, a.tobytes()) for n, a in from_parameters(parameters).items()]
        for parameters in (unpacked, packed)
    )
    assert ours == theirs


class Scribbling(undrift.Client):
    """Overwrites what it received, and the report that it shares with every other client."""

    shared = np.zeros(650, np.float32)

    def starting_weights(self, instructions):
        self.received["trainable"] += 1
        return super().starting_weights(instructions)

    def report(self, start, trained, instructions):
        instructions["table"][:] += 1
        self.shared[:] = trained.update * instructions["table"]
        return {"update": self.shared}


class Scribbled(undrift.FedAvg):
    client = Scribbling

    def instructions(self, server_round):
        return {"table": np.zeros(1, np.float32)}


def test_no_array_is_shared_between_clients_or_with_the_server(calls):
    settings = "model=linear strategy._target_=test_direct.Scribbled"
    assert left_by(settings, LocalGrid) == left_by(settings, Messages)
    assert calls == [3, 3]


def hooks_heard(kind, monkeypatch):
    heard = []

    def noting(hook):
        return lambda *given: heard.append(hook.__name__) or hook(*given)

    with monkeypatch.context() as patch:
        for owner, names in {
            undrift.Client: "starting_weights correction local_round report settle",
            undrift.FedAvg: "cohort instructions download check aggregate",
        }.items():
            for name in names.split():
                patch.setattr(owner, name, noting(getattr(owner, name)))
        left_by("", kind)
    return heard


def test_every_hook_is_called_in_the_same_order(monkeypatch, calls):
    heard = hooks_heard(LocalGrid, monkeypatch)
    assert (heard, len(set(heard)), calls) == (hooks_heard(Messages, monkeypatch), 10, [3, 3])


class OwnFit(undrift.Client):
    def fit(self, parameters, config):
        raise undrift.BadInputError(f"{len(parameters)} array")


class Fitting(undrift.FedAvg):
    client = OwnFit


def test_a_client_with_a_fit_of_its_own_gets_messages(calls):
    with pytest.raises(RunFailedError, match="failed: 1 array"):
        run_on(f"{SMALL} strategy._target_=test_direct.Fitting")
    assert not calls
