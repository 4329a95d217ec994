"""The modules in a user's working folder that a run's settings name."""

import shutil
from pathlib import Path

from conf.groups import GROUPS
from conf.schema import Config
from task.targets import OUR_PACKAGES


def own_files(config: Config) -> list[Path]:
    """Return the named modules and packages, and the modules beside them, which they may import."""
    blocks = config.model_dump()
    targets = [*config.code_targets, *(str(blocks[g].get("_target_", "task")) for g in GROUPS)]
    names = {target.replace(":", ".").partition(".")[0] for target in targets} - {*OUR_PACKAGES}
    named = [
        path for name in names for path in (*Path().glob(f"{name}.py"), *Path(name).rglob("*.py"))
    ]
    beside = (path for path in Path().glob("*.py") if path.stem not in OUR_PACKAGES)
    return sorted({*named, *beside}) if named else []


def copy_own_files(config: Config, app: Path) -> None:
    """Put them in a Flower app, which carries them to every node."""
    for path in own_files(config):
        (app / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, app / path)
