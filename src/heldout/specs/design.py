"""Everything that decides a model's shape and first weights."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from heldout.settings.base import Natural, Settings, located
from heldout.settings.kinds import AnyKind
from heldout.specs.command import Command
from heldout.specs.depths import AnyDepth, Standard
from heldout.specs.feed_forwards import FeedForwardSettings
from heldout.specs.front_ends import AnyFrontEnd, TokenTable
from heldout.specs.model import ModelSettings
from heldout.specs.parts import Architecture, Learner, Part

_ONE_TRANSFORMER = Learner(kind="transformer")


def _command(given: Any) -> Any:
    return given if isinstance(given, dict | Command) else {"run": given}


class Slots(Settings):
    """The places for parts. A new one must default to None, which leaves released ids as they are."""

    front_end: AnyFrontEnd = TokenTable(kind="table")
    depth: AnyDepth = Standard(kind="standard")
    feed_forward: AnyKind[FeedForwardSettings] | None = None
    architecture: AnyKind[Architecture] | None = None
    """In place of the one transformer."""
    command: Annotated[Command, BeforeValidator(_command, json_schema_input_type=Command | list[str])] | None = None
    """In place of any model. A list of arguments may stand for it."""

    def parts(self) -> dict[str, Part]:
        return {slot: part for slot in Slots.model_fields if (part := getattr(self, slot))}

    @property
    def learner(self) -> Learner:
        return self.command or self.architecture or _ONE_TRANSFORMER

    @property
    def passes(self) -> int:
        """As trained; 0 if it does not loop."""
        return self.depth.trained_passes()

    def as_trained(self) -> dict[str, int | None]:
        """What a measure may vary."""
        return {"refine": self.front_end.adjustments(), "passes": self.passes}

    def modules(self) -> list[Part]:
        """The parts that are the user's own code."""
        return [part for part in self.parts().values() if part.is_own_code()]


class Design(Slots):
    model: ModelSettings
    seed: Natural = 0

    @property
    def body_layers(self) -> int:
        return self.depth.body_layers(self.model.layers)

    @property
    def can_cache(self) -> bool:
        return all(part.can_cache for part in self.parts().values())

    def check(self) -> None:
        """Mistakes are located within the arm."""
        for slot, part in self.parts().items():
            with located(slot):
                part.check(self)
