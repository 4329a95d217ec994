"""Turn sites that trust their server into guarded ones. Keys, ids and state stay as they are."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import tomli_w

from client_app.site.site_config import NODE_CONFIG, SiteConfig, read_text
from conf.errors import BadInputError
from task.files import write_atomically
from undrift.deploy import scripts
from undrift.deploy.folder import Deployment, port_beside


def upgrade_federation(deployment: Deployment) -> list[Path]:
    """Return the folders of the sites that are elsewhere, and must be upgraded there."""
    folders = [*map(deployment.site, deployment.clients())]
    here = [folder for folder in folders if (folder / NODE_CONFIG).exists()]
    configs = {folder: _guarded_config(folder) for folder in here}  # all are checked first
    for folder, config in configs.items():
        _write_site(folder, config)
    if deployment.is_open:
        _keep(deployment.server / "start.sh")
        deployment = replace(deployment, control_port=port_beside(deployment.port))
        deployment.write_server()
    replace(deployment, is_guarded=True).save()
    return [folder for folder in folders if folder not in here]


def upgrade_site(folder: Path) -> None:
    _write_site(folder, _guarded_config(folder))


def _guarded_config(folder: Path) -> str | None:
    """Return the new node.toml, or None if the site is guarded already."""
    script, text = read_text(folder / "start.sh"), read_text(folder / NODE_CONFIG)
    if scripts.NODE_COMMAND in script:
        return None
    if not (found := re.search(r"--superlink[= ]+['\"]?([\w.:-]+)", script)):
        raise BadInputError(f"{folder / 'start.sh'} does not name the server with --superlink")
    if not re.search(r"(?m)^server\b", text):
        text = f"{tomli_w.dumps({'server': found[1]})}{text.rstrip()}\n{scripts.POLICY}"
    SiteConfig.parse(text, folder / NODE_CONFIG)
    return text


def _write_site(folder: Path, config: str | None) -> None:
    if config:
        _keep(folder / "start.sh")
        write_atomically(folder / NODE_CONFIG, config)
        script = scripts.start_script(scripts.NODE_COMMAND.split())
        write_atomically(folder / "start.sh", script, scripts.EXECUTABLE)


def _keep(script: Path) -> None:
    """Its operator may have edited it."""
    if not (copy := script.with_name("start-before-upgrade.sh")).exists():
        shutil.copy(script, copy)
