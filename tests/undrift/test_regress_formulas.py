"""R's formulas, against patsy's design matrices, and what a site will take as a term."""

import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from trials import assert_matches, regress, trial, write_sites

from conf.errors import BadInputError
from task.regression.expressions import Expression
from undrift.studies.regress.formula import FormulaError, parse

TABLE = trial().rename(columns={"years": "years.seen", "falls": "no. of falls"})


def fitted(formula):
    TABLE.assign(id=[f"p{n}" for n in TABLE.index]).to_csv("all.csv", index=False)
    return regress(formula, "task.path=all.csv")


@pytest.mark.parametrize(
    ("ours", "patsys", "names"),
    [
        ("arm * AGE", "arm * age", "(intercept) arm=Placebo age arm=Placebo:age"),
        ("0 + arm + stage", "0 + arm + stage", "arm=Drug arm=Placebo stage=II stage=III"),
        ("age - 1", "age - 1", "age"),
        ("arm / age", "arm / age", "(intercept) arm=Placebo arm=Drug:age arm=Placebo:age"),
        ("(arm + stage)^2", "(arm + stage)**2", None),
        ("relevel(stage, ref='ii')", "C(stage, Treatment('II'))", "(intercept) stage=I stage=III"),
        ("C(stage, Treatment(reference='III'))", "C(stage, Treatment('III'))", None),
        ("factor(died, levels=c(1, 0))", "C(died, Treatment(1))", "(intercept) died=0"),
        (
            "log(crp, 2) + I(-age^2 / 100) + sqrt(years.seen)",
            "np.log2(crp) + I(-age**2 / 100) + np.sqrt(Q('years.seen'))",
            None,
        ),
        (
            "I(age >= 65 & !(stage %in% c('I', 'II'))) + `no. of falls`",
            "I(1 * ((age >= 65) & (stage == 'III'))) + Q('no. of falls')",
            None,
        ),
        ("scale(age) + poly(crp, 2, raw=TRUE)", "standardize(age, ddof=1) + crp + I(crp**2)", None),
        (
            "bs(age, knots=c(60, 70), Boundary.knots=c(20, 110))",
            "bs(age, knots=[60, 70], lower_bound=20, upper_bound=110)",
            None,
        ),
    ],
)
def test_terms_are_coded_as_r_codes_them(ours, patsys, names):
    found, oracle = fitted(f"score ~ {ours}"), smf.ols(f"score ~ {patsys}", TABLE).fit()
    assert_matches(found, oracle.params, oracle.bse)
    assert names is None or [*found.coefficients.term] == names.split()


def test_orthogonal_polynomials_and_natural_splines_are_those_of_their_definitions():
    powers = np.linalg.qr(np.vander(TABLE.age - 65, 4, increasing=True))
    basis = (powers.Q * np.sign(powers.R.diagonal()))[:, 1:]
    oracle = smf.ols("score ~ basis", {"score": TABLE.score, "basis": basis}).fit()
    assert_matches(fitted("score ~ poly(age, 3)"), oracle.params, oracle.bse)

    found = fitted("score ~ crp + ns(age, df=3)")
    knots = [*map(float, re.findall(r"[\d.]+", found.coefficients.note[2]))]
    assert knots == [*np.quantile(TABLE.age, [0.01, 1 / 3, 2 / 3, 0.99], method="inverted_cdf")]
    # Truncated cubes that cancel beyond the last knot span the same curves.
    cubes = [
        ((TABLE.age - k).clip(0) ** 3 - (TABLE.age - knots[3]).clip(0) ** 3) / (knots[3] - k)
        for k in knots[:3]
    ]
    table = TABLE.assign(a=cubes[0] - cubes[2], b=cubes[1] - cubes[2])
    oracle = smf.ols("score ~ crp + age + a + b", table).fit()
    assert found.coefficients.coefficient[1] == pytest.approx(oracle.params.crp, abs=1e-9)
    [test] = found.summary["joint_tests"]
    assert test["p_value"] == pytest.approx(float(oracle.f_test("age = a = b = 0").pvalue))


def test_sites_place_knots_near_the_pooled_quantiles():
    write_sites(TABLE)
    note = regress("score ~ ns(crp, 2)", min_rows=5).coefficients.note[0]
    assert float(re.findall(r"[\d.]+", note)[1]) == pytest.approx(TABLE.crp.median(), abs=0.2)


def test_a_category_that_no_complete_row_has_is_no_reference():
    TABLE.assign(crp=TABLE.crp.where(TABLE.stage != "I")).to_csv("t.csv", index=False)
    found = regress("score ~ crp + stage", "task.path=t.csv").coefficients
    assert [found.term[2], found.note[2], len(found)] == ["stage=III", "against stage=II", 3]


@pytest.mark.parametrize(
    ("formula", "word", "told"),
    [
        ("ill ~ arm + agee", "agee", "no column 'agee'; did you mean age?"),
        ("il ~ arm", "il", "no column 'il'"),
        ("ill ~ arm + lg(crp)", "lg", "no function lg(); did you mean log?"),
        ("ill ~ arm + log(stage)", "stage", "holds categories"),
        ("ill ~ arm crp", "arm crp", "cannot be read"),
        ("ill ~ arm + crp +", "+", "cannot be read"),
        ("ill ~ arm + I(crp */ 2)", "/", "cannot be read"),
        ("ill ~ log(crp + age", "(", "never closed"),
        ("ill ~ age^2", "^", "I(age^2)"),
        ("ill ~ age > 65", ">", "I(age > 65)"),
        ("ill ~ age + (1 | site)", "|", "no random effects"),
        ("ill ~ relevel(arm, 'Sham')", "'Sham'", "it has Drug, Placebo"),
        ("ill ~ ns(age, free=3)", "ns", "the arguments of ns() are"),
        ("ill = age", "ill = age", "OUTCOME ~ TERMS"),
        ("ill ~ __import__('os')", "__import__", "no function"),
    ],
)
def test_a_bad_formula_points_at_the_word_and_lists_the_columns(formula, word, told):
    with pytest.raises(BadInputError) as raised:
        fitted(formula)
    problem, shown, marks, columns = str(raised.value).splitlines()
    assert told in problem
    assert shown[marks.index("^") : len(marks)] == word
    assert "stage, crp, years.seen" in columns


WORDS = [
    "a",
    "b",
    "`c_d`",
    "'e'",
    "0",
    "1",
    "2",
    ".5",
    ".",
    "+",
    "-",
    "*",
    "/",
    ":",
    "^",
    "(",
    ")",
    "(",
    ")",
    ",",
    "=",
    "==",
    "!",
    "&",
    "|",
    "%in%",
    "~",
    "log",
    "I",
    "[",
    "]",
    "in",
    "é",
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS), max_size=8))
def test_any_text_is_a_formula_or_gets_a_message(words):
    text = "y ~ " + " ".join(words)
    try:
        formula = parse(text, ["y", "a", "b"])
    except FormulaError as error:
        pointers = [str(error).splitlines()[2].strip("^ ")]
    else:
        pointers = [factor.label for term in formula.terms for factor in term]
    assert all(pointer in text for pointer in pointers)


@pytest.mark.parametrize(
    "given",
    [{"operation": "eval", "column": "1"}, {"operation": "log"}, {"operation": "number"}],
)
def test_a_site_takes_only_the_listed_operations(given):
    with pytest.raises(ValidationError):
        Expression.model_validate(given)
