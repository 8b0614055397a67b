import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fxlab

ROOT = Path(__file__).parents[1]


def test_every_public_name_resolves_and_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert all(getattr(fxlab, name) and re.search(rf"\b{name}\b", manual) for name in fxlab.__all__)


def test_private_torch_apis_are_imported_in_one_package():
    private = re.compile(r"^\s*(?:from|import) torch[\w.]*\._|(?<![\"'])\btorch\._[a-zA-Z]", re.MULTILINE)
    files = [path for path in (ROOT / "fxlab").rglob("*.py") if private.search(path.read_text())]
    assert {path.parent.name for path in files} == {"_torch"}


@pytest.mark.slow
def test_a_built_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    program = (
        "import fxlab; lab = fxlab.explore(*fxlab.examples.gpt(layers=1, length=8), patterns=['attention', 'gelu']);"
        "assert 'image/svg+xml' in lab._repr_mimebundle_() and lab.benchmark(seconds=0.01).table.correct.all();"
        "print(fxlab.__file__)"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True
    )
    assert done.stdout.startswith(str(tmp_path))
