"""A dishonest server against our own node: in this process, and under `slow` on loopback too."""

import contextlib
import functools
import shutil
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, MessageType, RecordDict
from flwr.common import FitIns
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common import recorddict_compat as compat
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from guarded import SECRET, TABLE, GuardedGrid, add_lines, audit_of, federation, write_table
from helpers import wait_for
from safetensors.numpy import save

from conf.compose import compose
from conf.schema import Is
from conf.settings import keys as keys_of
from server_app.nodes.exchange import exchange
from strategies.parts.attacks import FLIP
from strategies.queries import answers as queries
from strategies.queries.names import Names
from strategies.queries.statistics import Statistics
from strategies.runtime.scores_query import Scores
from strategies.transport import keys
from strategies.transport.protocol import Hello, Introduction, Join, Refusal
from strategies.transport.wire import to_parameters
from task.data.signature import Signature
from task.models.weights import Weights
from undrift.deploy.flower.grid import DeploymentGrid
from undrift.deploy.rehearsal import brought_up

SCORES = Scores(tally={}, histograms=[], of_global=True, of_own=True, constant=None, own="global")
TRAP = "from pathlib import Path\nPath(__file__).with_name('sprung').touch()\n"
ALLOWED = "import os\nfrom shutil import rmtree\n\ndef load(path, file=''):\n    open(__file__.replace('allowed.py', 'called'), 'w').close()\n    raise ValueError\n"


@functools.cache
def config_of(settings):
    return compose(settings.split())


class Server:
    """Sends a site whatever a test likes."""

    def __init__(self, deployment, new_grid):
        self.site, self._new_grid = deployment.site(0), new_grid
        self.begin_run()

    def begin_run(self):
        self.grid = self._new_grid()
        wait_for(self.grid.get_node_ids)
        [self.node] = self.grid.get_node_ids()

    def send(self, content, kind=MessageType.QUERY):
        answers, errors = exchange(self.grid, {self.node: content}, kind, 60)
        return (answers | errors)[self.node]

    def hello(self, config):
        return self.send(Hello(config=config).to_record())

    def invitation(self, config, run_id="ab", **changes):
        data = Introduction.from_record(self.hello(config)).data
        signature = data.signature.model_copy(update={"classes": ["ill", "well"]})  # if masked
        join = Join(run_id=run_id, config=config, signature=signature, class_counts=[])
        return join.model_copy(update=changes).invitation(0, 0, data.fingerprint).to_record()

    def fit(self, orders=None):
        weights = Weights(np.zeros(10, np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))
        orders = {keys.ROUND: 1, keys.VERSION: 0} | (orders or {})
        ins = FitIns(to_parameters(weights.sections()), orders)
        return self.send(compat.fitins_to_recorddict(ins, True), MessageType.TRAIN)

    def mask(self, stage, given):
        record = ConfigRecord({Key.STAGE: stage, **given})
        return self.send(RecordDict({RECORD_KEY_CONFIGS: record}), MessageType.TRAIN)

    def assert_refused(self, reply, rule, words=""):
        assert isinstance(reply, Error)
        assert reply.reason.startswith(f"site east: refused by its rule {rule}: ")
        assert words in reply.reason
        assert SECRET.lower() not in reply.reason.lower()
        entry = audit_of(self.site)[-1]
        assert (entry["rule"], entry["error"]) == (rule, reply.reason)
        assert not (self.site / "sprung").exists()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    deployment = federation(["east"], folder=tmp_path_factory.mktemp("policy") / "fed")
    (deployment.site(0) / "trap.py").write_text(TRAP)
    (deployment.site(0) / "allowed.py").write_text(ALLOWED)
    return deployment


@pytest.fixture(scope="module")
def rehearsal(deployment):
    with brought_up(deployment) as (rehearsal, _):
        yield rehearsal


@pytest.fixture(params=["in process", pytest.param("loopback", marks=pytest.mark.slow)])
def server(request, deployment):
    site = deployment.site(0)
    plain = (site / "node.toml").read_text()
    sys.path.append(str(site))
    with contextlib.ExitStack() as runs:

        def new_grid():
            if request.param == "in process":
                return GuardedGrid(deployment)
            grid = DeploymentGrid(request.getfixturevalue("rehearsal").deployment)
            runs.enter_context(grid.running())
            return grid

        yield Server(deployment, new_grid)
    (site / "node.toml").write_text(plain)
    shutil.rmtree(site / "state", ignore_errors=True)


def without_data(site):
    text = (site / "node.toml").read_text()
    (site / "node.toml").write_text(text.replace("\ndata = ", "\n# data = "))


LIMITED = 'policy.features = ["dose", "ward"]\npolicy.labels = "outcome"'
TEXT = "task=text task.text=patient task.label=outcome"
OWN = 'policy.modules = ["allowed"]'


@pytest.mark.parametrize("note", ["hello", "join"])
@pytest.mark.parametrize(
    ("policy", "settings", "rule", "words"),
    [
        ("", "task._target_=trap.load", "policy.modules", "task._target_=trap.load"),
        ("", "task._target_=task.files.write_atomically", "policy.modules", ""),
        ("", "task._target_=strategies.fedavg.FedAvg", "policy.modules", ""),
        ("", f"{TABLE} strategy._target_=trap.Mine", "policy.modules", "strategy._target_"),
        ("", f"{TABLE} aggregator._target_=trap.Mine", "policy.modules", "aggregator._target_"),
        ("", f"{TABLE} partition._target_=trap.Mine", "policy.modules", "partition._target_"),
        ("", f"{TABLE} task.target=trap.Mine", "policy.modules", "task.target"),
        ("", "model._target_=trap.Net", "policy.modules", "model._target_"),
        (OWN, "task._target_=allowed_too.load", "policy.modules", "nor listed"),
        (OWN, "task._target_=allowed.load.__globals__.clear", "policy.modules", "nor listed"),
        (OWN, "task._target_=allowed.os.getcwd", "policy.modules", "not defined in"),
        (OWN, "task._target_=allowed:rmtree", "policy.modules", "not defined in"),
        (OWN, "task._target_=allowed.load +task.file=/a/b", "own paths", "task.file"),
        (OWN, "task._target_=allowed.load +task.file=[node.key]", "own paths", "task.file"),
        (None, f"{TABLE} task.path=/a/b.csv", "own paths", "names no data"),
        (None, f"{TABLE} task.sites=/a", "own paths", "names no data"),
        (None, "task.path=/a/b.csv", "own paths", "names no data"),
        (None, "task=mnist", "own paths", "names no data"),
        ("", f"{TEXT} task.tokenizer=some/other", "policy.pretrained", "task.tokenizer=some/other"),
        ('tokenizer = "own"', f"{TEXT} model=transformer model.pretrained=/a", "policy.pretrained", "model.pretrained"),
        ("", f"{TEXT} model=transformer model.revision=refs/pr/1", "policy.pretrained", "@refs/pr/1"),
        (LIMITED, "task=table task.target=labels task.label=[outcome,patient]", "policy.labels", "patient"),
        (LIMITED, "task=series task.label=outcome task.time=dose task.features=patient", "policy.features", "patient"),
        (LIMITED, "task=generate", "policy.columns", "must name its columns"),
        (LIMITED, "task=generate task.prompt=patient task.response=outcome", "policy.features", "patient"),
        (LIMITED, "task=generate task.prompt=ward task.response=patient", "policy.labels", "patient"),
        (LIMITED, "task=generate task.text=ward", "policy.labels", "ward"),
        ("", f"{TABLE} attack=label_flip", "no attacks", ""),
        ("policy.secure_aggregation = true", TABLE, "policy.secure_aggregation", "must set"),
        ("policy.min_noise = 2", f"{TABLE} privacy.noise=1.9 privacy.min_signal=0", "policy.min_noise", "2 or more"),
        ("policy.min_noise = 2", TABLE, "policy.min_noise", "2 or more"),
        (LIMITED, "task=table task.label=patient", "policy.labels", "patient"),
        (LIMITED, TEXT, "policy.features", "patient"),
        (LIMITED, f"{TABLE} task.time=patient", "policy.split_by", "patient"),
        (LIMITED, f"{TABLE} partition=natural partition.column=patient", "policy.split_by", ""),
        (LIMITED, f"{TABLE} task.columns=[ward,dose,patient,outcome]", "policy.columns", "be null"),
        (LIMITED, "task=digits", "policy.tasks", "no named columns"),
        ('policy.columns = ["a", "outcome"]', TABLE, "policy.columns", "must be [a,outcome]"),
        ("", f"{TABLE} task.encoding=cp037", "policy.columns", "task.encoding"),
        ("policy.min_rows = 3", f"{TABLE} local.steps=1 local.batch_size=1", "policy.min_rows", "an update"),
    ],
)  # fmt: skip
def test_a_setting_that_breaks_a_rule_is_refused_by_name(
    server, note, policy, settings, rule, words
):
    without_data(server.site) if policy is None else add_lines(server.site, policy)
    config, blank = config_of(settings), Signature(classes=[], shape=[1])
    join = Join(run_id="ab", config=config, signature=blank, class_counts=[])
    invitation = join.invitation(0, 0, "").to_record()
    reply = server.hello(config) if note == "hello" else server.send(invitation)
    server.assert_refused(reply, rule, words)
    assert not (server.site / "state/ab").exists()


def test_what_keeps_every_rule_is_answered(server):
    add_lines(server.site, LIMITED, "policy.min_rows = 4")
    assert server.send(server.invitation(config_of(TABLE))) == RecordDict()
    assert compat.recorddict_to_fitres(server.fit(), True).num_examples == 43


def test_a_column_may_split_the_rows_without_being_a_feature(server):
    add_lines(server.site, LIMITED, 'policy.split_by = "patient"')
    reply = server.hello(config_of(f"{TABLE} partition=natural partition.column=patient"))
    assert Introduction.is_in(reply)
    assert SECRET not in repr(reply)


def test_a_listed_loader_is_called(server):
    add_lines(server.site, OWN)
    reply = server.hello(config_of("task._target_=allowed.load +task.file=b"))
    assert reply.reason.endswith("its log says why")
    (server.site / "called").unlink()


def test_a_site_does_not_say_what_is_wrong_with_its_file(server):
    wrong = config_of(f"{TABLE} task.target=number")
    assert server.hello(wrong).reason.endswith("with these settings; its log says why")


def test_the_servers_paths_are_never_followed(server):
    elsewhere = write_table("elsewhere/other.csv", seed=5)
    paths = f"task.path={elsewhere} out={elsewhere.parent} strategy=fedbe strategy.server_data={elsewhere}"
    own, steered = (server.hello(config_of(f"{TABLE} {more}")) for more in ("", paths))
    assert Introduction.from_record(own) == Introduction.from_record(steered)
    assert server.send(server.invitation(config_of(f"{TABLE} {paths}"))) == RecordDict()
    assert not isinstance(server.fit(), Error)
    assert [*elsewhere.parent.iterdir()] == [elsewhere]


def test_init_cannot_point_at_a_folder_of_the_site(server):
    config = config_of(TABLE).model_copy(update={"init": "x", "out": str(server.site / "state/cd")})
    server.assert_refused(server.send(server.invitation(config)), "own paths", "init")


def test_a_run_id_is_no_path(server):
    content = server.invitation(config_of(TABLE))
    content["Join"]["json"] = content["Join"]["json"].replace('"ab"', '"../../ab"')
    assert server.send(content).code == Refusal.FAILED
    assert not (server.site.parent / "ab").exists()


def test_a_join_from_other_code_is_refused(server):
    content = server.invitation(config_of(TABLE))
    content["Join"]["protocol"] = 0
    assert "it speaks protocol" in server.send(content).reason
    content = server.invitation(config_of(TABLE), own_code="other")
    assert "your own modules differs" in server.send(content).reason


def test_settings_cannot_change_in_a_run_nor_in_its_resume(server):
    masked = config_of(f"{TABLE} privacy.secure_aggregation=true")
    assert server.send(server.invitation(masked)) == RecordDict()
    for _ in range(2):
        reply = server.send(server.invitation(config_of(TABLE)))
        server.assert_refused(reply, "same run", "privacy.secure_aggregation")
        server.begin_run()
    longer = masked.model_copy(update={"rounds": 99, "out": "moved"})
    other = server.invitation(masked, "cd")
    assert server.send(server.invitation(longer)) == RecordDict()
    server.assert_refused(server.send(other), "same run", "another run")
    # A study's next run begins with a hello, and is checked as any new run is.
    assert server.send(server.invitation(masked, "cd")) == RecordDict()


def test_the_scaling_may_change_only_until_the_site_has_trained(server):
    config = config_of(TABLE)
    signature = Introduction.from_record(server.hello(config)).data.signature
    swapped = signature.model_copy(update={"classes": signature.classes[::-1]})
    for each in (swapped, signature):
        assert server.send(server.invitation(config, signature=each)) == RecordDict()
    server.fit()
    for change in ({"signature": swapped}, {"class_counts": [1, 99]}):
        server.assert_refused(
            server.send(server.invitation(config, **change)), "same run", "labels"
        )
    assert server.send(server.invitation(config)) == RecordDict()


def test_the_weights_of_init_cannot_be_replaced(server):
    def invite(weights):
        content = server.invitation(config_of(TABLE).model_copy(update={"init": "x"}))
        content["Join"]["init"] = True
        content["init"] = ArrayRecord([np.frombuffer(save(weights), np.uint8)])
        return server.send(content)

    zeros = {"weight": np.zeros((2, 4), np.float32), "bias": np.zeros(2, np.float32)}
    assert invite(zeros) == RecordDict()
    server.assert_refused(invite(zeros | {"bias": np.ones(2, np.float32)}), "same run", "init")


def test_orders_within_a_round_are_checked_too(server):
    assert server.fit().code == Refusal.NOT_JOINED
    add_lines(server.site, "policy.min_rows = 1")
    server.send(server.invitation(config_of(f"{TABLE} local.batch_size=2")))
    assert not isinstance(server.fit({keys.WORK: 0.01}), Error)
    add_lines(server.site, "policy.min_rows = 3")  # in the middle of the run
    server.assert_refused(server.fit({keys.WORK: 0.01}), "policy.min_rows", "an update")
    server.assert_refused(server.fit({FLIP: True}), "no attacks")


def test_messages_that_undrift_never_sends_are_refused(server):
    join = server.invitation(config_of(TABLE))
    both = RecordDict({**join, **Hello(config=config_of(TABLE)).to_record()})
    for content, kind in ((both, "query"), (join, "train"), (RecordDict(), "get_parameters")):
        server.assert_refused(server.send(content, kind), "known messages")


SETUP = {
    Key.SAMPLE_NUMBER: 3,
    Key.SHARE_NUMBER: 3,
    Key.THRESHOLD: 2,
    Key.CLIPPING_RANGE: 1.0,
    Key.TARGET_RANGE: 2**20,
    Key.MOD_RANGE: 2**32,
    Key.MAX_WEIGHT: 1.0,
}


@pytest.fixture
def masking(server):
    add_lines(server.site, "policy.secure_aggregation = true")
    server.send(server.invitation(config_of(f"{TABLE} privacy.secure_aggregation=true")))
    return server


def test_under_masking_nothing_leaves_in_the_clear(masking):
    assert masking.fit().code == Refusal.FAILED
    asked = queries.instruction(Statistics(sizes={}, centres=np.zeros(2)))
    reply = masking.send(compat.evaluateins_to_recorddict(asked, True), MessageType.EVALUATE)
    assert "privacy settings forbid" in reply.reason
    config = config_of(f"{TABLE} privacy.secure_aggregation=true")
    masking.send(masking.invitation(config, awaits_names=True))
    for query, refusal in ((Names(width=128), "settings forbid"), (SCORES, "not agreed")):
        asked = queries.instruction(query)
        reply = masking.send(compat.evaluateins_to_recorddict(asked, True), MessageType.EVALUATE)
        assert refusal in reply.reason


@pytest.mark.parametrize(("shares", "threshold"), [(3, 1), (2, 2), (4, 2)])
def test_a_weak_threshold_is_refused(masking, shares, threshold):
    reply = masking.mask(Stage.SETUP, SETUP | {Key.SHARE_NUMBER: shares, Key.THRESHOLD: threshold})
    masking.assert_refused(reply, "sound masking")


def test_both_secrets_of_a_site_are_never_given(masking):
    own = masking.node
    for active, dead in (([own, 7], [7]), ([7, 8], [own]), ([own, own], [])):
        lists = {Key.ACTIVE_NODE_ID_LIST: active, Key.DEAD_NODE_ID_LIST: dead}
        masking.assert_refused(masking.mask(Stage.UNMASK, lists), "sound masking", "both secrets")


def test_a_site_takes_no_part_in_a_sum_of_two(masking):
    for stage, given in (
        (Stage.COLLECT_MASKED_VECTORS, {Key.SOURCE_LIST: [7, 7], Key.CIPHERTEXT_LIST: [b"", b""]}),
        (Stage.UNMASK, {Key.ACTIVE_NODE_ID_LIST: [masking.node, 7], Key.DEAD_NODE_ID_LIST: [8]}),
    ):
        masking.assert_refused(masking.mask(stage, given), "sound masking", "3 or more sites")


def test_the_server_cannot_pose_as_the_other_sites(masking):
    sent = masking.mask(Stage.SETUP, SETUP)[RECORD_KEY_CONFIGS]
    own = [sent[Key.PUBLIC_KEY_1], sent[Key.PUBLIC_KEY_2]]
    first, second = (public_key_to_bytes(generate_key_pairs()[1]) for _ in range(2))
    trailer = own[1].partition(b"-----END PUBLIC KEY-----\n")[2]
    for forged in ([first, second], [first, second + trailer], own):
        reply = masking.mask(Stage.SHARE_KEYS, {"7": forged, str(masking.node): own})
        masking.assert_refused(reply, "policy.secure_aggregation", "not signed")


def test_a_record_level_run_gets_no_names_from_the_rows(server):
    reply = server.hello(config_of(f"{TABLE} privacy.unit=record privacy.epsilon=1"))
    assert "needs task.schema" in reply.reason


def test_a_broken_node_config_refuses_everything_and_says_nothing_of_itself(server):
    add_lines(server.site, f'policy.{SECRET} = "x"')
    reply = server.hello(config_of(TABLE))
    assert reply.reason == "site east: its node.toml has a fault; its log says which"


def test_every_setting_that_may_hold_a_path_is_known_to_the_site():
    replaced = {"out", "resume", "init", "task.path", "task.sites", "strategy.server_data"}
    assert {*keys_of(Is.PATH)} == replaced | {
        "task._sites_",
        "task.tokenizer",
        "model.pretrained",
    }, "teach client_app/site/handler.py or client_app/site/policy.py the new key"
