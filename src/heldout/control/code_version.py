"""The commit that a study is started from."""

import subprocess
from pathlib import Path

from heldout.store.results import Code


def code_version() -> Code:
    """Of heldout's own checkout if it runs from one, and otherwise of the working folder."""
    own = _checkout(Path(__file__).parent, Path(__file__).name)
    return own if own.commit else _checkout(Path.cwd(), ".")


def study_version(file: Path) -> Code:
    """Of the folder that holds a study file. If git does not track that file, the commit is dirty."""
    folder = file.resolve().parent
    code = _checkout(folder, ":/")
    return (
        code.model_copy(update={"dirty": True})
        if code.commit and not _git(folder, "ls-files", file.resolve().name)
        else code
    )


def _checkout(folder: Path, tracked: str) -> Code:
    if _git(folder, "ls-files", tracked) and (commit := _git(folder, "rev-parse", "--verify", "HEAD")):
        return Code(commit=commit, dirty=bool(_git(folder, "status", "--porcelain", "--untracked-files=no")))
    return Code()


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip()
