"""Users' modules, sound and not, as the text of their files."""

from support.trainer import Trainer

_SIZES = {"front_end": "vocabulary, width", "feed_forward": "width", "depth": "width, layers"}
_GIVEN = {"front_end": "tokens, layout", "feed_forward": "x", "depth": "blocks, x, layout"}


def source(slot, *forward, top="", init=""):
    """A front end has `x`, its table's rows; every module has `self.mix`, unless it is a depth scheme."""
    made = ["self.rows = nn.Embedding(vocabulary, width)"] if slot == "front_end" else []
    made += [init or "self.mix = nn.Linear(width, width)"] if slot != "depth" or init else []
    body = ["x = self.rows(tokens)"] * (slot == "front_end") + list(forward)
    return "\n".join(
        [
            *("import os, random, numpy, torch", "from torch import nn", top, "class Mine(nn.Module):"),
            *(
                f"    def __init__(self, {_SIZES[slot]}):",
                *(f"        {line}" for line in ["super().__init__()", *made]),
            ),
            *(f"    def forward(self, {_GIVEN[slot]}):", *(f"        {line}" for line in body)),
            "def build(settings, *sizes): return Mine(*sizes)",
        ]
    )


def arm(folder, name, slot, *forward, **more):
    """The file's path is absolute, so that a study with no file of its own finds it."""
    (path := folder / f"{name}.py").write_text(source(slot, *forward, **more))
    return {slot: {"kind": "module", "file": str(path)}}


def trainer_of(folder, slot, *forward, top="", init="", **changes):
    """Without the process that checks a module's settings, which would take longer than the test."""
    trainer = Trainer(folder, arms__sparse={}, **changes)
    part = {"kind": "module", "file": "mine.py", "source": source(slot, *forward, top=top, init=init)}
    trainer.run = type(trainer.run)(**trainer.run.model_dump(mode="json") | {slot: part})
    return trainer


def loops(times):
    return f"for block in blocks * {times}: x = block(x, layout)", "return x"


RANDOM_LOOPS = loops("(random.randint(0, 1) + numpy.random.randint(2) + int(torch.randint(1, 3, ())))")
