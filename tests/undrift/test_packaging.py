import ast
import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from helpers import REPOSITORY, summary_of


def test_the_wheel_runs_outside_the_checkout():
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(Path("dist").glob("*.whl"))).extractall("site")
    script = (
        "import sys, undrift.cli; undrift.cli.main(['run', 'rounds=1', 'out=r']);"
        "print(*(getattr(module, '__file__', None) for module in sys.modules.values()), sep='\\n')"
    )
    env = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], env=env, text=True
    ).splitlines()
    assert summary_of("r")["status"] == "completed"
    assert not [f for f in loaded if f.startswith(str(REPOSITORY)) and not f.startswith(sys.prefix)]


def test_flwr_run_has_nothing_to_install():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    lists = [
        project["project"]["dependencies"],
        *project["project"]["optional-dependencies"].values(),
    ]
    names = [re.match(r"[\w-]+", line)[0] for lines in lists for line in lines]
    assert names == project["tool"]["uv"]["exclude-dependencies"]


def test_what_is_imported_is_declared_and_the_reverse():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    ours, modules = project["tool"]["importlinter"]["root_packages"], set()
    for path in (path for package in ours for path in (REPOSITORY / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                modules |= {name.partition(".")[0] for name in names}
    homes = importlib.metadata.packages_distributions()
    outside = modules - {*ours, *sys.stdlib_module_names}
    imported = {homes[module][0].lower().replace("_", "-") for module in outside}
    declared = {re.match(r"[\w-]+", line)[0] for line in project["project"]["dependencies"]}
    assert declared == imported | {"hydra-submitit-launcher"}  # Hydra reads its settings


def test_a_local_run_does_not_import_flowers_superlink():
    script = "import sys, undrift.engines.running; sys.exit('flwr.superlink.grid' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_command_ends_quietly_when_its_output_is_closed():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "undrift", "new", "strategy", "mine"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
