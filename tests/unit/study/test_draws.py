"""`draw: per_seed`: each seed has its own data."""

import json

import pytest
from support import study_of
from support.fabricate import fabricate, sparse_wins

from heldout.errors import HeldoutError

ONE_DRAW = "share one draw of the data"


def test_seeds_differ_in_what_is_held_out_and_arms_do_not():
    runs = {(run.arm, run.seed): run for run in study_of(tests__roles__draw="per_seed").runs}
    assert all(runs["table", seed].data_id == runs["sparse", seed].data_id for seed in (0, 1))
    assert runs["table", 0].settings.data.held_out != runs["table", 1].settings.data.held_out
    assert runs["table", 1].id == study_of(tests__roles__data_seed=1, tests__roles__choice_seed=1).runs[1].id


@pytest.mark.parametrize("test", [{"kind": "recall"}, {"kind": "grid_roles", "held_out": ["right 3"]}])
def test_what_is_listed_as_held_out_stays(test):
    first, second = (run.settings.data for run in study_of(tests__roles=test | {"draw": "per_seed"}).runs[:2])
    assert first.held_out == second.held_out and (first.data_seed, second.data_seed) == (0, 1)


def test_fixed_examples_cannot_be_drawn():
    with pytest.raises(HeldoutError, match=r"tests\.roles\.draw: a cogs test has fixed examples"):
        study_of(tests__roles={"kind": "cogs", "draw": "per_seed"})


def test_a_verdict_says_when_it_rests_on_one_draw(project, heldout):
    fabricate(project, sparse_wins)
    assert ONE_DRAW in heldout("verdict", "study.yaml")
    assert json.loads(heldout("verdict", "study.yaml", "--json"))["better"]["one_draw"] == ["roles"]
    project.write(tests__roles__draw="per_seed")
    (pack,) = project.packs()
    assert len({member.data_id for member in pack.read().members}) == 2 == len(list(project.results.glob("data/*"))) - 1
    fabricate(project, sparse_wins)
    said = heldout("verdict", "study.yaml")
    assert "better: supported" in said and ONE_DRAW not in said
