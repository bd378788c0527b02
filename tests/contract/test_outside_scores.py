"""`heldout verdict --scores`, on numbers whose statistics can be worked out by hand."""

import pytest

STUDY = """
name: outside
arms: {new: {model: {width: 12}}, old: {model: {width: 24}}}
tests: {pairs: {kind: grid_pairs}}
rounds: {first: {runs: [{arms: [new, old], tests: [pairs], seeds: [0, 1, 2, 3, 4]}]}}
hypotheses:
  margin: {round: first, arm: new, against: old, tests: [pairs], rule: margin, margin_sds: 2, min_effect: 0}
  permutation: {round: first, arm: new, against: old, tests: [pairs], rule: permutation, alpha: 0.05, min_effect: 0.05}
  reversed: {round: first, arm: old, against: new, tests: [pairs], rule: margin, margin_sds: 2, min_effect: 0}
  line: {round: first, arm: new, reaches: 0.6, tests: [pairs], rule: margin}
"""
SCORES = {"new": [0.70, 0.72, 0.74, 0.76, 0.78], "old": [0.50, 0.52, 0.54, 0.56, 0.58]}
SD = 0.001**0.5
HALF_INTERVAL = 2.306004 * SD * (2 / 5) ** 0.5  # Student's t at 97.5%, with 8 degrees of freedom


def judged(folder, header, row, *flags, leave_out=0):
    rows = [row.format(arm=arm, seed=seed, score=score) for arm in SCORES for seed, score in enumerate(SCORES[arm])]
    (folder / "outside.yaml").write_text(STUDY)
    (folder / "table.csv").write_text("\n".join([header, *rows[leave_out:]]) + "\n")
    return folder.heldout("verdict", "outside.yaml", "--scores", "table.csv", "--json", *flags).json()


def test_each_rule_gives_its_known_answer(untrained):
    verdicts = judged(untrained, "test,arm,seed,held_out,familiar", "pairs,{arm},{seed},{score},1")
    assert {name: verdict["outcome"] for name, verdict in verdicts.items()} == {
        "margin": "supported",
        "permutation": "supported",
        "reversed": "failed",
        "line": "supported",
    }
    assert {verdict["registration"]["status"] for verdict in verdicts.values()} == {"exploratory"}
    test = verdicts["margin"]["tests"]["pairs"]
    assert (test["arm"]["mean"], test["against"]["mean"]) == pytest.approx((0.74, 0.54))
    assert (test["difference"], test["margin"]) == pytest.approx((0.2, 2 * SD))
    assert test["interval"] == pytest.approx([0.2 - HALF_INTERVAL, 0.2 + HALF_INTERVAL])
    assert (test["evidence"], test["win"], test["lead"], test["paired"]) == ("better", True, False, False)
    assert test["probability_of_improvement"] == 1
    assert verdicts["permutation"]["tests"]["pairs"]["p"] == pytest.approx(1 / 252)
    assert verdicts["reversed"]["tests"]["pairs"]["evidence"] == "worse"


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("test\tarm\tseed\theld_out", "pairs\t{arm}\t{seed}\t{score}", []),
        ("Test;Arm;Seed;Held_out", "pairs;{arm};{seed};{score:.0%}", []),
        ("arm,seed,pairs/held_out", "{arm},{seed},{score}", []),
        ("params.test,params.arm,params.seed,metrics.held_out,status", "pairs,{arm},{seed},{score},FINISHED", []),
        ("test,arm,seed,train_acc,val_acc", "pairs,{arm},{seed},1,{score}", ["--column", "held_out=val_acc"]),
    ],
)
def test_other_forms_of_the_table_read_the_same(untrained, header, row, flags):
    assert judged(untrained, header, row, *flags)["margin"]["tests"]["pairs"]["difference"] == pytest.approx(0.2)


def test_a_missing_seed_leaves_the_verdict_incomplete(untrained):
    verdicts = judged(untrained, "test,arm,seed,held_out", "pairs,{arm},{seed},{score}", leave_out=1)
    assert verdicts["margin"]["outcome"] == "incomplete"
