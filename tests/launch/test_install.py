"""The package works away from the checkout, however it was installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_smoke_runs_from_an_installed_copy(tmp_path, source):
    project = tmp_path / "project"
    for folder in ("pipeline", "data_prep", "launch", "configs", "slurm"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        run(
            sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project
        )  # through an sdist
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *words)
        requirement = f"git+{project.as_uri()}"
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(project)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = "from flowlm_launch.recipe_files import shipped; print(shipped('configs'), shipped('slurm'))"
    assert all(
        Path(path).is_relative_to(site) for path in run(sys.executable, "-c", where, **options).split()
    )
    assert "pass@1" in run(site / "bin" / "flowlm", "run", "smoke", **options)
