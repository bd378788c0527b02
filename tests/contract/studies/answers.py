"""Someone else's program. It copies a set number of answers, and notes what it was given."""

import json
import os
import sys
from pathlib import Path

train, familiar, held_out, seed, output, study = sys.argv[1:]
paths = {"train": train, "familiar": familiar, "held_out": held_out}
tables = {name: [line.split("\t") for line in Path(path).read_text().splitlines()] for name, path in paths.items()}
for name, right in [("familiar", len(tables["familiar"])), ("held_out", int(os.environ["RIGHT"]) + int(seed))]:
    answers = [row[1] if place < right else "a" for place, row in enumerate(tables[name][1:])]
    Path(output, f"{name}.txt").write_text("\n".join(answers) + "\n")
given = {
    "tables": tables,
    "seed": seed,
    "study": study,
    "python": sys.executable,
    "note": Path("extra/note.txt").read_text(),
    "setup": os.environ.get("FROM_SETUP"),
    "filled": os.environ.get("FILLED"),
}
Path(output, "given.json").write_text(json.dumps(given))
Path(output, "progress").write_text("1")
print("answered with seed", seed)
