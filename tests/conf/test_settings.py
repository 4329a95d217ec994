"""The traits in the schema, and the migration of stored settings."""

import pytest

from conf import migrations
from conf.compose import compose
from conf.schema import Config, Is
from conf.settings import forbidden_changes, has, is_implied, is_incidental, keys
from conf.validation import validate

TEXT = ["task=text", "task.path=a.csv"]


def stored(words, **old):
    values = compose(words).model_dump(
        exclude={"stratify": True, "probe_model": True, "model": {"min_tokens"}}
    )
    return values | old


def test_a_block_passes_its_traits_on():
    assert has("+partition.anything", Is.PROBLEM)
    assert has("faults.dropout", Is.PROBLEM)
    assert not has("faults.timeout", Is.PROBLEM)
    assert {*keys(Is.FILE_FORMAT)} >= {"task.decimal", "task.encoding", "task.missing"}


def test_a_resume_may_change_only_what_alters_no_round():
    before = compose(["task=regression"])
    after = compose(["task=regression", "rounds=9", "wandb.project=p", "task.sites=3", "seed=1"])
    assert forbidden_changes(before, after).keys() == {"task.sites", "seed"}
    assert is_incidental("task.sites", "hospitals")
    assert not is_incidental("rounds", 9)


def test_a_setting_that_a_stored_run_lacks_means_the_schemas_default():
    assert is_implied("personal.checked", False)
    assert not is_implied("personal.checked", True)
    assert not is_implied("local.lr", 0.1)


@pytest.mark.parametrize(
    ("old", "expected"),
    [({}, (False, 1)), ({"compatibility": 1}, (False, 1)), ({"compatibility": 2}, (True, 16))],
)
def test_a_stored_config_keeps_its_split_and_its_padding(old, expected):
    config = validate(Config, stored([*TEXT, "model=bag"], **old))
    assert (config.stratify, config.model.min_tokens) == expected
    assert validate(Config, config.model_dump()) == config


def test_a_head_that_format_1_trained_under_dropout_cannot_resume():
    words = [*TEXT, "model=transformer", "model.train=head"]
    assert "dropout" in migrations.why_not_resumable(stored(words))
    assert not migrations.why_not_resumable(stored(words, compatibility=2))
    assert not migrations.why_not_resumable(compose(words).model_dump())
