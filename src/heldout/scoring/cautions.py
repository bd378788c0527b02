"""What a reader of a trained model's scores should be warned of."""

from contextlib import suppress

from torch import nn

from heldout.batches.sets import Sets
from heldout.models.aux_losses import aux_loss_warnings
from heldout.models.transformer import device_of
from heldout.scoring.prediction import precision
from heldout.specs.cautions import run_warnings
from heldout.study.runs import RunSettings


def warnings_on(model: nn.Module, run: RunSettings, sets: Sets) -> list[str]:
    """Call it after scoring: it runs the model, which may change what a user's module keeps outside its weights."""
    trained, held_out = (int(sets[name].lengths.max(initial=0)) for name in ("train", "held_out"))
    found = run_warnings(run, run.train, (trained, held_out))
    if any(hasattr(module, "aux_loss") for module in model.modules()):
        # A module may refuse a lone short example, and a finished run is not lost for that.
        with suppress(Exception), precision(run, device_of(model)):
            found += aux_loss_warnings(model)
    return found
