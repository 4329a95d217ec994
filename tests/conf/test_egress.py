"""What may leave a site, for each kind of privacy."""

import pytest

from conf.schema import Form, Privacy
from conf.schema.egress import egress_of

NO, MASKED, PLAIN = Form.WITHHELD, Form.MASKED, Form.PLAIN
CLIENTS, RECORDS = {"noise": 1}, {"epsilon": 1, "unit": "record"}
MASKING = {"secure_aggregation": True}


@pytest.mark.parametrize(
    ("settings", "updates", "sums", "real", "simulated", "noised", "names"),
    [
        ({}, "exact", PLAIN, PLAIN, PLAIN, NO, PLAIN),
        (MASKING, "exact", MASKED, MASKED, MASKED, NO, MASKED),
        (CLIENTS, "clipped", NO, NO, NO, NO, PLAIN),
        (CLIENTS | MASKING, "clipped", NO, NO, NO, NO, MASKED),
        (RECORDS, "noised", NO, NO, PLAIN, PLAIN, PLAIN),
        (RECORDS | MASKING, "noised", NO, NO, MASKED, MASKED, MASKED),
    ],
)
def test_the_form_in_which_each_kind_of_value_leaves(
    settings, updates, sums, real, simulated, noised, names
):
    egress = egress_of(Privacy(**settings), has_schema=False, samples_clients=False)
    assert (egress.updates, egress.sums, egress.noised_scores) == (updates, sums, noised)
    assert (egress.scores(True), egress.scores(False), egress.names) == (real, simulated, names)


def test_a_schema_makes_names_public_and_only_sampled_noised_cohorts_are_secret():
    privacy = Privacy(**CLIENTS, **MASKING)
    public, sampled = egress_of(privacy, True, False), egress_of(privacy, False, True)
    assert (public.names, public.shows_lone_names, public.shows_cohorts) == (PLAIN, True, True)
    assert (sampled.shows_lone_names, sampled.shows_cohorts) == (False, False)
    assert egress_of(Privacy(**RECORDS), False, True).shows_cohorts


def test_a_value_leaves_in_one_form_only():
    allowed = [
        (form.allows(is_masked=False), form.allows(is_masked=True)) for form in (NO, MASKED, PLAIN)
    ]
    assert allowed == [(False, False), (False, True), (True, False)]
