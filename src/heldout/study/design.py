"""Everything that decides a model's shape and first weights."""

from heldout.study.depths import AnyDepth, Looped, Standard
from heldout.study.front_ends import AnyFrontEnd, Table
from heldout.study.model import ModelSettings
from heldout.study.plugins import UserModule
from heldout.study.settings import Mistake, Natural, Settings
from heldout.study.sq import SqTransformer


class Design(Settings):
    front_end: AnyFrontEnd = Table(kind="table")
    depth: AnyDepth = Standard(kind="standard")
    feed_forward: UserModule | None = None
    architecture: SqTransformer | None = None
    model: ModelSettings
    seed: Natural = 0

    @property
    def passes(self) -> int:
        """As trained; 0 if it does not loop."""
        return self.depth.passes if isinstance(self.depth, Looped) else 0

    @property
    def body_layers(self) -> int:
        return self.model.layers - self.depth.head - self.depth.tail if isinstance(self.depth, Looped) else 0

    def as_trained(self) -> dict[str, int | None]:
        """What a measure may vary."""
        return {"refine": getattr(self.front_end, "refine", None), "passes": self.passes}

    def modules(self) -> list[UserModule]:
        return [part for part in (self.front_end, self.feed_forward, self.depth) if isinstance(part, UserModule)]

    def check(self) -> None:
        """Mistakes are located within the arm."""
        if self.passes and self.body_layers < 1:
            raise Mistake(f"head and tail leave none of the {self.model.layers} layers for the Body.", "depth")
        if self.model.tied and self.front_end.kind not in ("table", "class_snap"):
            raise Mistake("has no table to tie the output layer to. Set tied to false for this arm.", "front_end")
