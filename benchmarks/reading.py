"""Reading a user's examples must take time in proportion to their size."""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Row, run
from benchmarks.training import Bench

_READ = """
import time
from pathlib import Path
from heldout.tasks.own_files import Files
test = Files(kind="files", train="train.csv", held_out="held_out.csv")
began = time.process_time()
test.remarks(test.read({"train": Path("train.csv"), "held_out": Path("held_out.csv")}))
Path("seconds").write_text(str(time.process_time() - began))
"""


def _write(path: Path, size: int, seed: int) -> None:
    """Rows of about 160 bytes, nearly all distinct."""
    draw = random.Random(seed)
    phrases = [" ".join(f"w{draw.randrange(2000)}" for _ in range(5)) for _ in range(2000)]
    with path.open("w") as file:
        size -= file.write("id,input,target\n")
        while size > 0:
            given = " ".join(draw.choices(phrases, k=3))
            size -= file.write(f"{size},{given},{given[:70].upper()}\n")


def reading_rows(bench: Bench) -> Iterator[Row]:
    """In CPU time, which other work on the machine disturbs less. The small file is read before and after."""

    def read(megabytes: int) -> tuple[float, float]:
        if not (folder := bench.folder / f"reading-{megabytes}").exists():
            folder.mkdir()
            _write(folder / "train.csv", megabytes * 10**6, 0)
            _write(folder / "held_out.csv", 10**5, 1)
        peak = run(sys.executable, "-c", _READ, folder=folder)
        return float((folder / "seconds").read_text()), peak

    (before, least), (large, most), (after, _) = read(40), read(400), read(40)
    small = (before + after) / 2
    detail = f"{large:.3g} s against {small:.3g} s of CPU time"
    yield Row("Reading 400 MB of examples, over 40 MB", large / small, most=11, detail=detail)
    yield Row("Its peak memory", most, form="{:.2f} GB", detail=f"against {least:.2f} GB")
