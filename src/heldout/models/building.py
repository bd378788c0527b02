"""The model that a run's settings ask for."""

from heldout.models.outputs import Model
from heldout.models.transformer import Transformer
from heldout.study.design import Design
from heldout.tasks.datasets import DataSet


def build_model(design: Design, dataset: DataSet) -> Model:
    if design.architecture:
        model: Model = design.architecture.module().build(design, dataset)
        return model
    return Transformer(design, dataset.vocabulary_size, dataset.longest)
