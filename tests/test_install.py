"""The package, installed in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")


def run(*command, folder):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_init_gives_a_folder_in_which_the_commands_work(tmp_path, way):
    source, python, folder = tmp_path / "source", tmp_path / "env/bin/python", tmp_path / "my-study"

    def litter(parent, names):
        at_top = ["results", "data", "build"] * (parent == str(ROOT))
        return shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *at_top)(parent, names)

    shutil.copytree(ROOT, source, symlinks=True, ignore=litter)
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=tmp_path)
    # The dependencies are borrowed, since fetching torch again would take minutes. heldout itself is not.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if way == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", source, folder=tmp_path)
    else:
        for words in ("init", "add .", "commit -m all"):
            run(*GIT, *words.split(), folder=source)
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", package, folder=tmp_path)
    shutil.rmtree(source)
    assert run(python, "-c", "import heldout; print(heldout.__file__)", folder=tmp_path).startswith(str(site))

    run(python.with_name("heldout"), "init", "my-study", folder=tmp_path)
    assert "447 of 447 runs remain" in run(python, "-m", "snakemake", "--profile", "slurm", "-n", folder=folder)
    demo = folder / "config/studies/demo.yaml"
    demo.write_text(demo.read_text().replace("steps: 2000", "steps: 5").replace("20000", "200, familiar: 20"))
    with demo.open("a") as file:
        file.write("record: {curve_points: 1}\n")
    printed = run(python, "-m", "snakemake", "--cores", "2", "--config", "study=demo", folder=folder)
    assert "sparse-beats-dense" in printed and (folder / "results/demo/report/index.html").exists()


def test_init_overwrites_nothing(tmp_path, heldout):
    heldout("init", folder := tmp_path / "it's mine")
    (site := folder / "profiles/site.yaml").write_text("mine")
    (folder / "Snakefile").unlink()
    assert str(site) in heldout("init", folder)
    assert (site.read_text(), (folder / "Snakefile").read_text()) == ("mine", (ROOT / "Snakefile").read_text())
    assert "is a file" in heldout("init", site, code=2)
