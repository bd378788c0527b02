"""Results with chosen scores, written through the store without training, for tests of what reads them."""

import json
import os
from functools import cache

from heldout.analysis.registration import register
from heldout.data.datasets import ensure_dataset, read_examples
from heldout.specs.front_ends import KitSettings
from heldout.store.claims import Holder, take
from heldout.store.results import PREDICTIONS, Code, CurvePoint, KitHealth, Provenance, Result, publish, read_result
from heldout.study.runs import work_id


def register_all(project):
    register(project.store, project.study, project.study.round_order, Code(commit="c" * 40, dirty=False))


def curve(steps, score, upto=1.0):
    shares = [point / 10 for point in range(1, int(10 * upto) + 1)]
    return [CurvePoint(step=int(steps * s), loss=1 - s, familiar=s**0.5, held_out=score * s**2) for s in shares]


def fabricate(project, score_of, runs=None, hardware="Test CPU", parts_used=16, node="a100", measures=False):
    store = project.store
    data = cache(lambda settings: ensure_dataset(store, settings))
    targets_of = cache(lambda settings, name: read_examples(store, data(settings), name).targets)
    for run in project.study.runs if runs is None else runs:
        if read_result(store, run.id):
            continue
        dataset, score, answers = data(run.settings.data), score_of(run), {}
        for name, share in (("familiar", 1.0), ("held_out", score)):
            targets = targets_of(run.settings.data, name)
            answers[name] = [
                f"{t} <end>" if i < round(share * len(targets)) else "<end>" for i, t in enumerate(targets)
            ]
        place = {"host": "n1", "job": None, "node": node, "gpu": "0", "device": "cpu", "hardware": hardware}
        front_end, steps = run.settings.front_end, run.settings.train.steps
        has_kit = isinstance(front_end, KitSettings)
        result = Result(
            **{"work": run.id, "outcome": "finished", "attempt": 1, "files": {}, "steps": steps, "tokens": 10 * steps},
            **{
                "parameters": 1000,
                "flops": 1e9,
                "train_seconds": 360,
                "score_seconds": 1,
                "curve": curve(steps, score),
            },
            settings=run.settings.model_dump(mode="json"),
            data_id=dataset.id,
            data=dataset.checksums,
            kit=KitHealth(parts=front_end.parts, used=parts_used, perplexity=parts_used) if has_kit else None,
            provenance=[Provenance(attempt=1, code=Code(), source="abc", versions={"torch": "2"}, **place)],
        )
        for measure in (None, *run.measures) if measures else (None,):
            claim = take(store.attempts(work := work_id(run.id, measure)), Holder.of(os.getpid()))
            own = {"work": work, "measure": measure.model_dump(mode="json"), "curve": []} if measure else {}
            publish(store, claim, result.model_copy(update=own), {PREDICTIONS: json.dumps(answers).encode()})
            claim.end("finished")


def sparse_wins(run):
    return (0.8 if run.arm == "sparse" else 0.2) + run.seed % 2 / 20
