"""The Python API. Import these from `heldout` itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from heldout.analysis.study import Analysis
    from heldout.data.datasets import DataSet
    from heldout.store.layout import Store
    from heldout.study.runs import RunSettings


def load_scores(study: str | Path, results: str | Path | None = None) -> "pd.DataFrame":
    """The rows and columns of scores.csv, from the records as they are now. Labels stay as written."""
    import pandas as pd

    from heldout.analysis.exports import scores

    table = scores(_analysis(study, results))
    return pd.DataFrame(list(table.rows), columns=list(table.columns)).astype({"familiar": float, "held_out": float})


def load_predictions(
    study: str | Path,
    results: str | Path | None = None,
    *,
    test: str | None = None,
    arm: str | None = None,
    seed: int | None = None,
    split: str = "held_out",
) -> "pd.DataFrame":
    """A row for each example and run. `split` may also be familiar, and the other keywords choose some of the runs."""
    import pandas as pd

    from heldout.analysis.exports import predictions
    from heldout.errors import HeldoutError, suggest

    analysis = _analysis(study, results)
    runs = analysis.study.runs
    if split not in ("held_out", "familiar"):
        raise HeldoutError(f"split is '{split}'. Choose held_out or familiar.")
    for key, wanted in {"test": test, "arm": arm, "seed": seed}.items():
        known = [str(getattr(run, key)) for run in analysis.study.runs]
        if wanted is not None and str(wanted) not in known:
            raise HeldoutError(f"No run has the {key} '{wanted}'. {suggest(str(wanted), known)}")
        runs = [run for run in runs if wanted is None or str(getattr(run, key)) == str(wanted)]
    table = predictions(analysis, runs, split)
    return pd.DataFrame(list(table.rows), columns=list(table.columns))


@dataclass(frozen=True)
class TrainedModel:
    module: "nn.Module"
    """On the CPU, in evaluation mode, with the last checkpoint's weights."""
    settings: "RunSettings"
    vocabulary: list[str]
    """Each token by its id; empty for text."""
    _store: "Store"
    _dataset: "DataSet"

    def answer(self, text: str) -> str:
        """The greedy answer to one input."""
        from heldout.scoring.prediction import ask

        return " ".join(ask(self._store, self.module, self.settings, self._dataset, text).tokens)


def load_model(run: str | Path, results: str | Path | None = None) -> TrainedModel:
    """`run` is a run's id, a unique start of it, or its folder."""
    from heldout.models.building import load_run
    from heldout.store.results import find_run

    store, result = find_run(str(run), _results(results))
    model, settings, dataset = load_run(store, result, None)
    return TrainedModel(model, settings, dataset.vocabulary, store, dataset)


def _analysis(study: str | Path, results: str | Path | None) -> "Analysis":
    from heldout.control.aggregate import analyse
    from heldout.store.layout import Store
    from heldout.store.registrations import open_study

    store = Store(_results(results))
    return analyse(store, open_study(store, study))


def _results(given: str | Path | None) -> str | Path:
    from heldout.control.options import load_options

    return given or load_options({}).results
