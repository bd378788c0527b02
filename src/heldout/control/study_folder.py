"""`heldout init`: a folder with the workflow, the profiles and the shipped studies."""

import os
from pathlib import Path

from heldout.errors import HeldoutError
from heldout.store.files import write_bytes

# In the repository these are links to the top folder's files, so there is one copy of each.
TEMPLATE = Path(__file__).parents[1] / "template"


def make_study_folder(folder: Path) -> list[Path]:
    """Adds what is missing. Returns the files that were there with other content, and are left as they are."""
    if folder.exists() and not folder.is_dir():
        raise HeldoutError(f"{folder} is a file. Name a folder, new or not.")
    kept = []
    for parent, _, names in os.walk(TEMPLATE, followlinks=True):
        for source in (Path(parent, name) for name in sorted(names) if not name.endswith(".pyc")):
            target = folder / source.relative_to(TEMPLATE)
            if not target.exists():
                write_bytes(target, source.read_bytes())
            elif target.read_bytes() != source.read_bytes():
                kept.append(target)
    if not os.path.lexists(link := folder / "slurm"):
        link.symlink_to("profiles/slurm")  # where `--profile slurm` looks
    elif link.resolve() != (folder / "profiles/slurm").resolve():
        kept.append(link)
    return kept
