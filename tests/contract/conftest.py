"""What the contract tests share. They use only what the manual shows, so a redesign has no reason to edit them."""

import contextlib
import csv
import fcntl
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import matplotlib
import pytest

STUDIES = Path(__file__).parent / "studies"
PROGRAMS = Path(sys.executable).parent
SLURM = {"sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"}


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def json(self):
        return json.loads(self.out)


@dataclass
class StudyFolder:
    """A folder made by `heldout init`. Each command must end with the exit code given, and show no traceback."""

    path: Path
    environment: dict

    def __truediv__(self, name):
        return self.path / name

    def heldout(self, *arguments, code=0):
        """Call the console script's function in this process, which saves importing torch each time."""
        (script,) = entry_points(group="console_scripts", name="heldout")
        out, err = io.StringIO(), io.StringIO()
        with (
            self.entered(),
            mock.patch.object(sys, "argv", ["heldout", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                status = script.load()()
            except SystemExit as stop:
                status = stop.code
        return checked(Ended(status or 0, out.getvalue(), err.getvalue()), code)

    def program(self, name, *arguments, code=0):
        command = [PROGRAMS / name, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True, timeout=900)
        return checked(Ended(done.returncode, done.stdout, done.stderr), code)

    def snakemake(self, *arguments, code=0):
        return self.program("snakemake", *arguments, code=code)

    @contextlib.contextmanager
    def entered(self):
        with contextlib.chdir(self.path), mock.patch.dict(os.environ, self.environment, clear=True):
            yield

    def rows(self, name):
        with (self / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def columns(self, name):
        with (self / name).open(newline="", encoding="utf-8") as file:
            return next(csv.reader(file))

    def contents(self, name="."):
        """Every file below a folder, but for Snakemake's and Python's own."""
        return {
            str(path.relative_to(self / name)): path.read_bytes()
            for path in (self / name).rglob("*")
            if path.is_file() and not {".snakemake", "__pycache__"} & set(path.parts)
        }

    def edit(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def copy(self, path):
        shutil.copytree(self.path, path)
        return StudyFolder(path, self.environment)


def checked(ended, code):
    assert ended.code == code, ended.text
    assert "Traceback" not in ended.text, ended.text
    return ended


def new_folder(path, environment):
    StudyFolder(path.parent, environment).heldout("init", path.name)
    shutil.copytree(STUDIES, path, dirs_exist_ok=True)
    return StudyFolder(path, environment)


@pytest.fixture(scope="session")
def laptop_environment(tmp_path_factory):
    """A machine with no Slurm and no GPU, whatever this one has, so that no test can submit a job."""
    programs = tmp_path_factory.mktemp("programs")
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for program in folder.absolute().iterdir():
            if program.name not in SLURM and not (programs / program.name).is_symlink():
                (programs / program.name).symlink_to(program)
    return {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))} | {
        "PATH": f"{PROGRAMS}{os.pathsep}{programs}",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "MPLCONFIGDIR": matplotlib.get_cachedir(),
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("laptop-cache")),
    }


@pytest.fixture
def untrained(tmp_path, laptop_environment):
    """A new study folder with the files of studies/, and no results."""
    return new_folder(tmp_path / "folder", laptop_environment)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, laptop_environment):
    """A study folder in which `known`, `own` and `wide` have run. Tests only read it, so xdist's workers share it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    path, done = root / "contract-trained", root / "contract-trained.done"
    with (root / "contract-trained.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(path, ignore_errors=True)
            folder = new_folder(path, laptop_environment)
            with (folder / "Snakefile").open("a") as file:
                file.write((STUDIES / "own-rule.txt").read_text())
            targets = ["copied.csv", "results/known/report/index.html", "results/wide/scores.csv"]
            folder.snakemake(*targets, "--cores", "1", "--config", "study=known.yaml,own.yaml,wide.yaml")
            done.touch()
    return StudyFolder(path, laptop_environment)


@pytest.fixture
def trained_copy(trained, tmp_path):
    """A copy of `trained`, for a test that writes."""
    return trained.copy(tmp_path / "copy")
