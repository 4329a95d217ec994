import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.schema import Rules, Steps
from conf.schema.rules import Scale
from strategies.queries.columns import Columns
from strategies.queries.summaries import exact_profile
from task.data.examples import Corpus, Examples
from task.data.signature import Column, Signature, key
from task.findings.comparing import compare
from task.findings.finding import Finding, rules_file
from task.findings.self_check import against_total, one_sided

TASK = compose(["task=table", "task.label=outcome", "task.path=none.csv"]).task
RANDOM = np.random.default_rng


def profile(table):
    columns, cells = [], []
    for title, values in table.items():
        names = None
        if np.asarray(values).dtype.kind == "U":
            names, values = np.unique(values, return_inverse=True)
            names = names.tolist()
        columns.append(Column(name=key(title), title=title, categories=names))
        cells.append(values)
    signature = Signature(classes=[], shape=[len(columns)], columns=columns)
    rows = Examples(np.column_stack(cells).astype(float), np.zeros(len(cells[0]), int))
    return exact_profile(Columns(rows, Corpus({"train": rows}, signature), signature, TASK))


def fixes(*tables):
    return [f.fix for f in compare(dict(zip("abcdef", map(profile, tables), strict=False)))]


def normal(seed, rows=100, **columns):
    random = RANDOM(seed)
    return {title: random.normal(*usual, rows).round(1) for title, usual in columns.items()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("title", "usual", "times", "plus", "rule"),
    [
        ("age", (62, 11), 12, 0, "0.0833333"),
        ("bodyWeight", (78, 15), 2.2046, 0, "0.453592"),
        ("RSBP", (150, 25), 1 / 7.5, 0, "7.50062"),
        ("temp", (37, 0.5), 1.8, 32, "{times: 0.555556, plus: -17.7778}"),
        ("x", (78, 15), 2.2046, 0, "0.453592"),
        ("x", (50, 10), 1000, 0, "0.001"),
        ("x", (0, 1), 1000, 0, "0.001"),
    ],
)
def test_another_unit_is_found_by_the_server_and_by_the_site(seed, title, usual, times, plus, rule):
    a, b, c = (normal(3 * seed + n, 200, **{title: usual}) for n in range(3))
    c[title] = c[title] * times + plus
    assert fixes(a, b, c) == [f"c: {{scale: {{{title}: {rule}}}}}"]
    total = profile({title: np.concatenate([site[title] for site in (a, b, c)])}).variables
    found = [
        finding.model_copy(update={"site": name})
        for name, site in zip("abc", (a, b, c), strict=True)
        for finding in against_total(profile(site), total)
    ]
    assert [f.fix for f in one_sided(found, dict.fromkeys("abc", 200))] == fixes(a, b, c)


def test_an_impossible_age_is_found_among_other_patients():
    adults = [normal(seed, age=(62, 11)) for seed in range(2)]
    assert fixes(*adults, normal(2, age=(84 * 12, 60))) == ["c: {scale: {age: 0.0833333}}"]


@pytest.mark.parametrize(
    "other",
    [
        {"age": (84, 5)},
        {"age": (28, 5)},  # as far from 62 as kilograms are from pounds
        {"age": (9, 2), "weight": (35, 7)},
        {"weight": (125, 22)},
        {"crp": (60, 20), "sbp": (95, 20), "glucose": (240, 55)},
    ],
)
def test_other_patients_are_no_finding(other):
    usual = {"age": (62, 11), "weight": (78, 15), "crp": (5, 1.6), "sbp": (140, 22)}
    usual["glucose"] = (110, 25)
    for seed in range(0, 15, 3):
        assert not fixes(
            normal(seed, **usual), normal(seed + 1, **usual), normal(seed + 2, **usual | other)
        )


def test_sites_that_are_all_unlike_are_no_finding():
    assert not fixes(*(normal(n, sales=(10 * 6**n, 2 * 6**n)) for n in range(6)))


@pytest.mark.parametrize(
    ("values", "extra", "expected"),
    [
        (np.arange(60, 160), [-999], ["c: {missing: {x: [-999]}}"]),
        (np.arange(60, 160), [-1] * 9, ["c: {missing: {x: [-1]}}"]),
        (np.arange(200, 300), [0] * 9, ["c: {missing: {x: [0]}}"]),
        (np.arange(100) % 24, [99] * 9, ["c: {missing: {x: [99]}}"]),
        (np.arange(100) % 3, [9] * 9, ["c: {missing: {x: [9]}}"]),
        (np.arange(40, 96), [99] * 5, []),
        (np.arange(100) * 6, [999], []),
        (np.arange(100) % 2, [-1] * 40, []),
        (np.arange(-60, 40), [-99], []),
        (np.arange(1, 100), [0] * 40, []),
    ],
)
def test_a_code_for_missing_lies_apart(values, extra, expected):
    assert fixes({"x": values}, {"x": values}, {"x": [*values, *extra]}) == expected


def test_zeros_that_every_site_has_are_amounts():
    assert not fixes(*[{"dose": [*range(200, 300), *[0] * 30]}] * 3)


@pytest.mark.parametrize(
    ("title", "usual", "own", "is_found"),
    [
        ("chol", range(200, 300), 0, True),
        ("grade", [1, 2, 3], 0, True),
        ("grade", [1, 2, 3], 3, False),
        ("hiv", [0, 1], 0, False),
        ("sex", ["f", "m"], "f", False),
        ("cost", [*[0] * 90, *range(50, 60)], 0, False),
        ("beds", [300], 120, False),
        ("HOSPNUM", range(200, 300), 395, False),
    ],
)
def test_a_constant_column(title, usual, own, is_found):
    others = {title: np.resize(usual, 100)}
    assert bool(fixes(others, others, {title: [own] * 100})) == is_found


@pytest.mark.parametrize(
    ("usual", "own", "rule"),
    [
        (["no", "yes"], [0, 1], "{0: 'no', 1: 'yes'}"),
        ([0, 1], ["no", "yes"], "{'no': 0, 'yes': 1}"),
        ([0, 1], [1, 2], "{1: 0, 2: 1}"),
        ([0, 0, 0, 0, 1], [2, 2, 2, 2, 1], "{2: 0}"),  # 1 is yes, and 2 is no
        (
            ["alert", "drowsy", "unconscious"],
            ["a", "d", "u"],
            "{a: alert, d: drowsy, u: unconscious}",
        ),
        (["ex-smoker", "never"], ["ex smoker", "never"], "{ex smoker: ex-smoker}"),
        (["no", "yes"], ["n", "y"], None),  # which a run reads alike
        (["a+", "b+"], ["a-", "b+"], None),
        (["stage i", "stage iii"], ["stage ii", "stage iii"], None),
        ([1, 2, 3], [2, 3, 4], None),
        (["clerk", "nurse"], ["clerk", "driver", "nurse"], None),
    ],
)
def test_another_coding(usual, own, rule):
    others = {"x": np.resize(usual, 120)}
    expected = [f"c: {{recode: {{x: {rule}}}}}"] if rule else []
    assert fixes(others, others, {"x": np.resize(own, 120)}) == expected


def test_each_sites_own_wards_are_no_finding():
    assert not fixes(*({"ward": [f"{site} east", f"{site} west"] * 50} for site in "abc"))


@pytest.mark.parametrize(
    ("usual", "own", "moments", "is_found"),
    [
        ("Body weight", "body_weight_kg", (78, 15), True),
        ("sbp", "systolic", (78, 15), True),
        ("systolic_bp", "diastolic_bp", (45, 9), False),
        ("x1", "x2", (78, 15), False),
        ("vitamin c", "vitamin d", (20, 15), False),
    ],
)
def test_two_names_for_one_column(usual, own, moments, is_found):
    found = fixes(*(normal(n, **{usual: (78, 15)}) for n in range(2)), normal(2, **{own: moments}))
    assert found == ([f"c: {{rename: {{{own}: {usual}}}}}"] if is_found else [])


def test_a_renamed_column_is_compared_too():
    tables = [normal(n, glucose=(110, 25)) for n in range(2)] + [normal(2, glucose_mmol=(6, 1.4))]
    assert fixes(*tables) == ["c: {rename: {glucose_mmol: glucose}}", "c: {scale: {glucose: 18}}"]


def test_new_rules_follow_the_given_ones():
    earlier = {"recode": {"sex": {"1": "male"}}, "scale": {"t": {"times": 2, "plus": 1}}}
    rule = Steps(recode={"Sex": {"male": "m", "female": "f"}}, scale={"t": Scale(times=10)})
    finding = Finding(kind="units", site="c", column="t", why="", rule=rule)
    assert yaml.safe_load(rules_file([finding], Rules.of({"C": earlier}))) == {
        "C": {
            "recode": {"Sex": {1: "m", "male": "m", "female": "f"}},
            "scale": {"t": {"times": 20, "plus": 10}},
        }
    }


NUMBERS = st.sampled_from([0, 1, 2, -1, 9, 99, -999, 1e-30, 3e38, -3e38, np.nan]) | st.floats(
    -1e6, 1e6
)
NAMES = st.sampled_from(
    ["f", "m", "male", "1", "01", "2", "yes", "no", "a b", "a-b", "'", "é", ": "]
)
CELLS = st.lists(NUMBERS, min_size=1, max_size=9) | st.lists(NAMES, min_size=1, max_size=4)
TITLES = st.sampled_from(["age", "sex", "gender", "temp", "temp_c", "x", "7", "a: b"])


@given(st.lists(st.dictionaries(TITLES, CELLS, min_size=1), min_size=1, max_size=4))
def test_any_sites_give_rules_that_can_be_read(tables):
    profiles = [profile({t: np.resize(cells, 60) for t, cells in own.items()}) for own in tables]
    found = compare(dict(zip("abcd", profiles, strict=False)))
    against_total(profiles[0], profiles[-1].variables)
    rules = Rules.of(yaml.load(rules_file(found, Rules()), yaml.BaseLoader) or {})
    assert {*rules.blocks} == {finding.site for finding in found if not finding.setting}
