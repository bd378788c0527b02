"""A study keeps the run ids that 57b5671 gave it. With any others, its finished runs would be trained again."""

QUICKSTART = {
    "attention": ("recall-table", "20f7d9e75a26 8d8779e59d14 4894b1f4f7eb d650fe4a2652 f66e7ec20965"),
    "convolution-4": ("recall-table-attention", "6ce402983a87 3b5e7c0f1c33 953c125f97e8 0a85ee39146c da9f07bfcc99"),
    "convolution-8": ("recall-table-attention", "e6a215cfa9db ca85137dbc48 d1e048202aa4 452bb9422387 e22b44008844"),
}
TUNED = """
    recall-table-s100-88dfff6e246a recall-table-s100-853ec3ae2177 recall-tuned-s0-1f48f9acbffd
    recall-table-delta_net-s100-f69d53b2e892 recall-table-delta_net-s100-7da4c71270b1 recall-tuned-s0-2c3b75c6c954
    recall-table-s100-2bb398ccae8e recall-table-s100-09481e36dd38 recall-tuned-s0-5df97df0e977
    recall-table-delta_net-s100-094009238e23 recall-table-delta_net-s100-f4a6c5505c58 recall-tuned-s0-bfa4e5f0154f
"""


def runs(folder, study):
    return folder.heldout("status", study, "--json").json()["runs"]


def test_the_quickstarts_ids(untrained):
    assert {(run["arm"], run["seed"]): run["run_id"] for run in runs(untrained, "frozen-quickstart.yaml")} == {
        (arm, seed): f"{start}-s{seed}-{end}"
        for arm, (start, ends) in QUICKSTART.items()
        for seed, end in enumerate(ends.split())
    }


def test_the_ids_of_tuning_runs_and_of_runs_that_wait_for_a_choice(untrained):
    assert sorted(run["run_id"] for run in runs(untrained, "frozen-tuned.yaml")) == sorted(TUNED.split())
