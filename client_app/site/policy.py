"""A site's policy: what its operator may set in node.toml."""

from conf.errors import BadInputError
from conf.schema import Count, Positive, Settings, Titles
from conf.schema.privacy import Delta


class Policy(Settings):
    """docs/reference/site.md gives each key's meaning."""

    modules: Titles = []  # noqa: RUF012
    pretrained: Titles = []  # noqa: RUF012
    features: Titles | None = None
    labels: Titles | None = None
    split_by: Titles = []  # noqa: RUF012
    columns: Titles | None = None
    min_rows: Count = 1
    secure_aggregation: bool = False
    min_noise: Positive | None = None
    max_epsilon: Positive | None = None
    delta: Delta = 1e-5
    noised_scores: bool = True

    @property
    def limits_columns(self) -> bool:
        return self.features is not None or self.labels is not None


class RefusedError(BadInputError):
    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(f"refused by its rule {rule}: {reason}")
        self.rule = rule


def kept_here(error: BadInputError, told: str) -> BadInputError:
    """Return an error of which the server learns only `told`."""
    discreet = BadInputError(told)
    discreet.add_note(error.with_notes())
    return discreet
