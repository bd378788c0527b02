"""The program that runs a user's task. Given a folder, it writes the sets there; otherwise it checks the settings."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from heldout.errors import HeldoutError
from heldout.settings.base import digest
from heldout.specs.frozen_imports import FrozenImports
from heldout.specs.own_code import describe, inspected, settings_for
from heldout.specs.user_module import UserCode
from heldout.tasks.examples import SEEN, Examples, flaw
from heldout.tasks.module import ModuleTask

_MOST_EXAMPLES, _MOST_CHARACTERS = 2_000_000, 500_000_000  # in one split


def _rows(task: ModuleTask, module: ModuleType, split: str) -> Iterator[tuple[str, str, str]]:
    """A generator that ignores `rng` for the global ones repeats all the same."""
    seed = int(digest([task.data_seed, split])[:8], 16)
    random.seed(seed + 1)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    number = size = 0
    for number, row in enumerate(module.examples(settings_for(module, task), split, random.Random(seed)) or (), 1):
        if problem := _problem(row, task.labels):
            raise HeldoutError(f"{task.file}: example {number:,} of {split}, {row!r:.100}: {problem}.")
        given, target, category = (" ".join(text.split()) for text in (*row, "")[:3])
        if number > _MOST_EXAMPLES or (size := size + len(given) + len(target)) > _MOST_CHARACTERS:
            raise HeldoutError(
                f"{task.file}: {split} is past the limit of {_MOST_EXAMPLES:,} examples or "
                f"{_MOST_CHARACTERS:,} characters. `examples` must come to an end."
            )
        yield given, target, category or (SEEN if split == "train" else "all")
    if not number:
        raise HeldoutError(f"{task.file}: `examples` yields nothing for the split '{split}'.")


def _problem(row: Any, has_labels: bool) -> str | None:
    if not (isinstance(row, tuple | list) and len(row) in (2, 3) and all(isinstance(text, str) for text in row)):
        return 'it must be (input, target) or (input, target, category), all strings. Join tokens with " ".join(...)'
    return flaw(row[0].split(), row[1].split(), has_labels)


def _write(task: ModuleTask, folder: Path) -> None:
    try:
        random.seed(0)  # for what the file draws as it is imported
        np.random.seed(0)
        module = FrozenImports(task).main()
        for split in ("train", "held_out"):
            (folder / split).write_bytes(Examples.of(_rows(task, module, split)).encode())
    except (Exception, SystemExit) as error:
        problem = str(error) if isinstance(error, HeldoutError) else describe(error, *task.texts)
        (folder / "problem").write_text(json.dumps(problem))


if __name__ == "__main__":
    request = json.loads(sys.stdin.buffer.read())
    if sys.argv[1:]:
        _write(ModuleTask(**request), Path(sys.argv[1]))
    else:
        print("\n" + json.dumps(inspected(UserCode(**request), "examples")))
