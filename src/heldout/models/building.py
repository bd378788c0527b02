"""The model that a run's settings ask for."""

from heldout.models.sq.model import SqModel
from heldout.models.transformer import Transformer
from heldout.study.design import Design
from heldout.tasks.datasets import DataSet

Model = Transformer | SqModel


def build_model(design: Design, dataset: DataSet) -> Model:
    if design.architecture:
        return SqModel(design, dataset.vocabulary_size, dataset.input_ids, dataset.target_ids)
    return Transformer(design, dataset.vocabulary_size, dataset.longest)
