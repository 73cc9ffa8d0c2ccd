"""The built wheel, with its required dependencies and no others."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from tests.adoption.support import ROOT
from tests.test_docs import blocks

COMMAND = "import importlib.metadata as m; m.entry_points(group='console_scripts')['stormsail'].load()()"


def required_by(distribution):
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield (needed := importlib.metadata.distribution(requirement.name))
            yield from required_by(needed)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    (stormsail,) = importlib.metadata.distributions(name="stormsail", path=[str(folder)])
    tops = {Path(each.locate_file(file.parts[0])) for each in required_by(stormsail) for file in each.files}
    for top in tops:
        if top.name != "..":
            (folder / top.name).symlink_to(top)
    return folder


@pytest.fixture
def python(installed, tmp_path):
    def run(code, *arguments):
        return subprocess.run(
            [sys.executable, "-S", "-c", code, *arguments],
            cwd=tmp_path,
            env={"PYTHONPATH": str(installed)},
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run


def test_the_wheel_holds_every_file_of_the_package(installed):
    def files(folder):
        found = (path for path in (folder / "stormsail").rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}

    assert files(installed) == files(ROOT / "src")
    assert (installed / "stormsail/py.typed").exists()


def test_the_readmes_program_and_the_command_need_no_extra(python):
    readme = ROOT / "README.md"
    assert python(blocks(readme, "python")[0]).stdout == blocks(readme, "text")[0]
    assert "card declined" in python(COMMAND, "runs", "--store", "sqlite:///trips.db").stdout
    assert python(COMMAND, "--version").stdout == f"stormsail {importlib.metadata.version('stormsail')}\n"


@pytest.mark.parametrize(
    ("extra", "program"),
    [
        ("postgresql", ["import stormsail.blocking as b; b.Engine('postgresql://127.0.0.1:1/x').open()"]),
        ("redis", ["import stormsail.fleet as f; f.share('redis://127.0.0.1:1')"]),
        ("prometheus", ["import stormsail.integrations.prometheus"]),
        ("opentelemetry", ["import stormsail.integrations.opentelemetry"]),
        ("dashboard", [COMMAND, "dashboard"]),
    ],
)
def test_a_missing_extra_is_named(python, extra, program):
    done = python(*program)
    assert done.returncode != 0
    assert done.stderr.endswith(f"install Stormsail with its {extra} extra\n")
