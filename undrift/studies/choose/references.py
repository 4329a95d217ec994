"""What the candidates are measured against, and the settings that make a run one of those."""

from conf.compose import compose
from conf.migrations import FORMAT_2_DEFAULTS
from conf.overrides import as_arguments
from conf.schema import Config, Iid, Natural
from conf.validation import flatten
from undrift.report.commands import DEFAULT_GROUPS, is_below
from undrift.studies.choose.preset import Arguments, by_key
from undrift.studies.choose.sequential import ALONE, CONSTANT

POOLED, TREES = "pooled", "pooled_trees"
REFERENCES = (ALONE, POOLED, TREES, CONSTANT)
_PARTS = ("aggregator", "server_opt", "codec", "attack", "refit")
_SETTINGS = (
    "fraction",
    "privacy",
    "faults",
    "personal",
    "local.own_buffers",
    "early_stopping.metric",
)


def without_federation(arguments: Arguments) -> Arguments:
    """Undo all that only a federation has. The defaults are spelt out, to undo an `experiment`."""
    defaults = flatten(compose([]).model_dump())
    plain = {key: value for key, value in defaults.items() if is_below(key, _SETTINGS)}
    plain |= {part: DEFAULT_GROUPS[part] for part in _PARTS}
    kept = {
        k: a for k, a in arguments.items() if not is_below(k, ["strategy", *_PARTS, *_SETTINGS])
    }
    earlier = {k: a for k, a in arguments.items() if k in FORMAT_2_DEFAULTS}
    return kept | by_key(as_arguments(plain), {}) | earlier


def as_pooled(config: Config, problem: Config) -> Config:
    """One client with all the rows, which takes as many steps as the federation does in all."""
    local, cohort = config.local, max(1, round(problem.fraction * (problem.clients or 1)))
    steps = local.steps and local.steps * cohort
    share = local.batch_share and local.batch_share / (problem.clients or 1)
    changes = {
        "clients": 1,
        "local": local.model_copy(update={"steps": steps, "batch_share": share}),
    }
    if config.site_column or config.site_files:  # the sites decide which rows are held out
        return config.model_copy(
            update=changes | {"partition": Natural(name="natural", column=config.site_column)}
        )
    return config.model_copy(update=changes | {"partition": Iid(name="iid")})
