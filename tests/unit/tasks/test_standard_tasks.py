"""The field's standard tasks, held against their definitions."""

from collections import Counter
from functools import cache, reduce
from itertools import pairwise

import pytest
from support import study_of
from sympy.combinatorics import Permutation

from heldout.errors import HeldoutError
from heldout.tasks.base import Task
from heldout.tasks.examples import labels_in, random_stream
from heldout.tasks.generated import Generated
from heldout.tasks.string_edits import HELD_OUT_PAIRS

KINDS = [name for name, kind in Task.kinds().items() if issubclass(kind, Generated)]
VARIANTS = [
    *({"kind": name, "labels": labels} for name in KINDS for labels in (True, False)),
    *({"kind": "copy", "variant": variant} for variant in ("reversed", "selective")),
    *({"kind": "group", "group": group} for group in ("Z60", "S3", "S5", "A5")),
    {"kind": "group", "answer": "final"},
    {"kind": "recall", "vocabulary": 8192, "tokens_per_pair": 16},
    {"kind": "modular_arithmetic", "brackets": True},
    {"kind": "string_edits", "split": "systematicity"},
]


def task_of(**given):
    return study_of(tests={"roles": {"examples": 400, "familiar": 100} | given}).tests["roles"]


@cache
def sets_of(**given):
    return task_of(**given).sets(None)


@pytest.mark.parametrize("given", VARIANTS, ids=lambda one: "-".join(map(str, one.values())))
def test_the_sets_are_apart_and_the_held_out_side_is_new(given):
    task, (train, familiar, held_out) = task_of(**given), sets_of(**given).values()
    assert [len(train), len(set(familiar.inputs)), len(set(held_out.inputs))] == [400, 100, 100]
    assert not set(train.inputs) & {*familiar.inputs, *held_out.inputs}
    assert set(familiar.categories) <= set(train.categories) and not set(held_out.categories) & set(train.categories)
    assert task.has_labels == all(a.count(" ") == b.count(" ") and "_" in b for a, b, _ in train.rows())
    assert task_of(**given, data_seed=1).sets(None)["held_out"] != held_out
    tokens = sum(task.lengths(a, b)[0] for a, b, _ in train.rows()) / 400
    assert 0.5 < task.size().tokens / tokens < 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_answer_never_reaches_a_data_set(monkeypatch, kind):
    task = task_of(kind=kind)
    draw = type(task).draw

    def spoiled(self, size, random):
        given, target = draw(self, size, random)
        return given, [*target[:-1], "wrong"]

    monkeypatch.setattr(type(task), "draw", spoiled)
    with pytest.raises(HeldoutError, match="its solver disagree"):
        task.sets(None)


@pytest.mark.parametrize(
    ("given", "text", "answer"),
    [
        ({"kind": "recall"}, "k1 v7 k2 v3 k2 . k1 .", "v3 v7"),
        ({"kind": "copy", "variant": "selective"}, ". s3 . . s1 s3", "s3 s1 s3"),
        ({"kind": "copy", "variant": "reversed"}, "s0 s0 s1", "s1 s0 s0"),
        ({"kind": "group"}, "start 1 0 1 1", "1 1 0 1"),
        ({"kind": "group", "group": "Z_5"}, "start 3 4 4", "3 2 1"),
        ({"kind": "modular_arithmetic"}, "1 - 2 * 4", "3"),
        ({"kind": "modular_arithmetic", "brackets": True}, "( ( 1 - 2 ) * - 3 )", "3"),
        ({"kind": "addition"}, "8 2 + 7 6 3", "5 9 3"),
        ({"kind": "hops", "nodes": 4}, "a b c d b c d a a > > d > >", "c b"),
        ({"kind": "string_edits"}, "reverse append s1 s2 , s3 s4", "s4 s3 s2 s1"),
        ({"kind": "string_edits"}, "prepend shift a b c , echo d e", "d e e b c a"),
        ({"kind": "string_edits"}, "repeat remove_first a b , swap_first_last c d e", "e d c e d c"),
        ({"kind": "string_edits"}, "remove_second copy a b , c d", "a b"),
    ],
)
def test_a_solver_gives_the_answer_worked_out_from_the_definition(given, text, answer):
    assert Task.of(given).solve(text.split()) == answer.split()


@pytest.mark.parametrize(("group", "order"), [("S3", 6), ("S5", 120), ("A5", 60)])
def test_permutations_compose_as_in_sympy(group, order):
    train = sets_of(kind="group", group=group)["train"]
    elements = {token: Permutation(list(map(int, token))) for text in train.inputs for token in text.split()[1:]}
    assert len(elements) == order and all(one.is_even for one in elements.values()) == (group == "A5")
    for given, target, _ in list(train.rows())[:50]:
        assert reduce(Permutation.__mul__, map(elements.get, given.split()[1:])) == elements[target.split()[-1]]


def test_recall_asks_each_key_once_and_mostly_soon():
    train = sets_of(kind="recall", vocabulary=8192, tokens_per_pair=16)["train"]
    gaps = []
    for given, target, category in train.rows():
        pairs, tokens = int(category.split()[0]), given.split()
        assert len(tokens) == 16 * pairs and sorted(labels_in(target)) == sorted(set(tokens[1 : 2 * pairs : 2]))
        gaps += [(at - 2 * pairs) / (14 * pairs) for at, label in enumerate(target.split()) if label != "_"]
    assert sum(gap < 0.5 for gap in gaps) > 0.7 * len(gaps)
    assert task_of(kind="recall", held_out=12).chance("held_out_labels", None) == 1 / 12


def test_always_answering_zero_scores_as_in_the_source_of_bracketed_arithmetic():
    task, random = task_of(kind="modular_arithmetic", brackets=True), random_stream(0)
    drawn = [task.draw(11, random) for _ in range(3000)]
    assert {len(given) for given, _ in drawn} == {11}
    assert sum(target == ["0"] for _, target in drawn) / 3000 == pytest.approx(0.27, abs=0.025)


def test_addition_draws_every_pair_of_lengths_with_no_leading_zero():
    numbers = [text.replace(" ", "").split("+") for text in sets_of(kind="addition")["train"].inputs]
    assert {(len(a), len(b)) for a, b in numbers} == {(a, b) for a in range(1, 6) for b in range(1, 6)}
    assert not any(len(one) > 1 and one.endswith("0") for pair in numbers for one in pair)


def test_systematicity_keeps_its_pairs_out_of_train():
    train, familiar, held_out = sets_of(kind="string_edits", split="systematicity").values()
    assert not {pair for text in train.inputs + familiar.inputs for pair in pairwise(text.split())} & {*HELD_OUT_PAIRS}
    assert set(held_out.categories) == {" ".join(pair) for pair in HELD_OUT_PAIRS}
    assert all(category in given for given, _, category in held_out.rows())


@pytest.mark.parametrize(("cutoff", "sizes"), [(22, [16_990, 3_920]), (25, [17_774, 3_136]), (26, [18_286, 2_624])])
def test_scan_splits_by_length_at_any_cutoff(cutoff, sizes):
    task = Task.of({"kind": "scan", "split": "length", "cutoff": cutoff, "familiar_share": 0})
    sets = task.sets(type("NoFiles", (), {"public": dict}))
    assert [len(sets["train"]), len(sets["held_out"])] == sizes and task.trained_range() == (1, cutoff)


def test_sizes_that_run_out_are_told():
    task = task_of(kind="group", trained=[2, 7], held_out=3)
    sets = task.sets(None)
    assert Counter(sets["held_out"].categories) == {"length 3": 8} and set(sets["familiar"].categories) == {"length 7"}
    assert "the held-out set has 8 examples, not 100" in task.remarks(sets)[1]
    with pytest.raises(HeldoutError, match="no familiar example: train holds every one"):
        task_of(kind="group", trained=2).sets(None)


def test_one_task_written_in_several_ways_has_one_id():
    ways = [{}, {"trained": "2-8"}, {"trained": ["5 - 8", 2, "3..4"]}, {"labels": True}]
    assert len({task_of(kind="recall", **way).id for way in ways}) == 1
    assert task_of(kind="recall", trained=[2, 8]).trained == (2, 8)
    assert "only fresh draws" in task_of(kind="recall", held_out=8).notes()[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "recall", "held_out": 32}, "held_out: 32 pairs need a vocabulary of 66"),
        ({"kind": "recall", "trained": "8-2"}, "runs backwards"),
        ({"kind": "recall", "trained": "2,8"}, "looks like several numbers"),
        ({"kind": "group", "group": "S9"}, "is not a group"),
        ({"kind": "hops", "held_out": 12}, "go all round a cycle"),
        ({"kind": "modular_arithmetic", "held_out": 20}, "has an odd length"),
        ({"kind": "copy", "filler": 5}, "has no effect on this variant"),
        ({"kind": "copy", "variant": "selective", "filler": 1000}, "past the limit of 8,192"),
        ({"kind": "copy", "trained": 1000, "examples": 5_000_000}, "past the limit of 200,000,000"),
    ],
)
def test_settings_that_cannot_be_drawn_are_refused(given, message):
    with pytest.raises(HeldoutError, match=message):
        task_of(**given)
