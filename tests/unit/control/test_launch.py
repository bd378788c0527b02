"""Planning only reads, and committing holds the study until it is released."""

import pytest
from support import TINY, changed, study_of

from heldout.control import launch
from heldout.errors import HeldoutError
from heldout.store.packs import PackFolder, pack_folders


def test_planning_writes_and_prints_nothing(project, capsys):
    assert [pack.runs for pack in project.plan(is_dry=False).packs] == [4]
    assert not project.results.exists()
    assert capsys.readouterr().out == ""


def test_a_second_study_keeps_the_packs_of_the_first_and_adds_only_its_own_runs(project):
    first = project.plan()
    both = launch.plan(first, [study_of(changed(TINY, name="other", rounds__first__runs__0__seeds=[1, 2]))])
    assert both.packs[0] == first.packs[0] and list(first.studies) == ["tiny"]
    assert [member.seed for member in both.packs[1].members] == [2, 2]
    assert len({pack.id for pack in both.packs}) == 2


def test_a_committed_plan_keeps_others_out_until_it_is_released(project):
    committed = launch.commit(project.plan(is_dry=False))
    assert [folder.read() for folder in pack_folders(project.store)] == list(committed.packs)
    with pytest.raises(HeldoutError, match="already being run"):
        project.plan(is_dry=False)
    committed.release()
    assert project.plan(is_dry=False).packs


def test_cancel_reaches_a_pack_that_its_controller_has_yet_to_start(project, heldout):
    (abandoned,) = project.packs()
    committed = launch.commit(project.plan(is_dry=False))
    assert "Stopping 2 runs" in heldout("cancel", "study.yaml", "--arm", "table")
    committed.release()
    coming = PackFolder(project.store.pack(committed.packs[0].id))
    assert coming.cancelled() == {run.id for run in project.study.runs if run.arm == "table"}
    assert not abandoned.cancelled()


def test_a_plan_that_another_command_has_overtaken_is_refused_and_holds_no_lease(project):
    stale = project.plan(is_dry=False)
    project.packs()
    with pytest.raises(HeldoutError, match="while this one planned"):
        launch.commit(stale)
    assert len(pack_folders(project.store)) == 1
    assert project.plan(is_dry=False).packs
