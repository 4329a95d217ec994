"""A site's node.toml."""

import tomllib
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from client_app.policy import Policy
from conf.errors import BadInputError
from conf.schema import Count, Settings, Title
from conf.validation import flatten, suggestion, validate

NODE_CONFIG, NODE_KEY, AUTHORITY, PEERS = "node.toml", "node.key", "ca.crt", "peers"
MAX_BYTES = 2**20
_PATHS = ("data", "state", "tokenizer", "pretrained")

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f\x7f]*$")]


class SiteConfig(Settings):
    server: Annotated[str, Field(pattern=r"^[\w.-]+:\d{1,5}$")]
    client: Annotated[int, Field(ge=0, alias="partition-id")]
    nodes: Annotated[Count | None, Field(alias="num-partitions")] = None
    name: Title | None = None
    data: Text | None = None
    state: Text = "state"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] | None = None
    tokenizer: Text | None = None
    pretrained: Text | None = None
    policy: Policy = Policy()

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse(read_text(folder / NODE_CONFIG), folder / NODE_CONFIG)

    @classmethod
    def parse(cls, text: str, path: Path) -> Self:
        """An unknown key is refused, since a misspelt rule would protect nothing."""
        try:
            given = tomllib.loads(text)
            known = [field.alias or name for name, field in cls.model_fields.items()]
            known += [f"policy.{name}" for name in Policy.model_fields]
            for key in (key for key in flatten(given) if key not in known):
                raise BadInputError(f"unknown key {key}{suggestion(key, known)}")
            return validate(cls, given)
        except (tomllib.TOMLDecodeError, BadInputError) as error:
            raise BadInputError(f"{path}: {error}") from None

    def node_config(self, folder: Path) -> dict[str, bool | float | int | str]:
        """Return what Flower would give the ClientApp, with paths that hold from any folder."""
        given = self.model_dump(by_alias=True, exclude={"server", "policy"}, exclude_none=True)
        policy = self.policy
        given |= {"ledger": str(folder), "ledger.delta": policy.delta}
        given |= {"ledger.max_epsilon": policy.max_epsilon} if policy.max_epsilon else {}
        given |= {"noised_scores": policy.noised_scores, "own-policy": policy.model_dump_json()}
        return given | {k: str(folder / Path(given[k]).expanduser()) for k in _PATHS if k in given}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInputError(f"{path} is over the limit of 1 MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInputError(f"{path} is not UTF-8 text; save it as that") from None
