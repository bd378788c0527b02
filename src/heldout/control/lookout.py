"""Follow a study while it runs, at a cost to the disk that grows with the running runs and not with the study.

A shared file system's servers answer for every file that is opened, and sites warn users who open many.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from heldout.analysis.evaluation import Evaluator
from heldout.analysis.study import Analysis
from heldout.report.run_rows import is_live
from heldout.store.layout import Store
from heldout.store.packs import Pack, PackFolder, pack_folders
from heldout.store.states import Survey
from heldout.study.loading import Study

_ANALYSIS_SECONDS = 120


class _KeptAnalysis(Analysis):
    """Its survey goes on being refreshed. Its scores, cost and caveats stay as they were."""

    @cached_property
    def _caveats(self) -> list[str]:
        return super().caveats()

    def caveats(self) -> list[str]:
        return self._caveats


class _FollowedPack:
    """A pool logs every attempt's start and end, so while its log stays the same no other run of its can begin."""

    def __init__(self, folder: PackFolder, pack: Pack) -> None:
        self.folder, self.works = folder, {work for member in pack.members for work in member.works()}
        self.stamps: list[object] = [None, None]  # at the last two looks, since the journal may lag the log
        self.spans: set[tuple[str, float, str | None]] = set()
        self.mishaps: tuple[str, set[str]] = "", set()  # what concerns runs that never began

    def changed_works(self) -> set[str]:
        stamp = []
        for path in (self.folder.pool_log, self.folder.path / "cancelled"):
            with suppress(OSError):
                stamp.append(((found := path.stat()).st_size, found.st_mtime_ns))
        before, is_quiet = self.spans, not stamp or self.stamps == [stamp, stamp]
        if not is_quiet:
            starts = self.folder.starts()
            self.spans = {(span.work, span.start, span.outcome) for start in starts for span in start.spans}
            self.mishaps = starts[-1].problem if starts else "", self.folder.cancelled()
        self.stamps = [self.stamps[-1], stamp]
        return {span[0] for span in self.spans if span not in before or span[2] is None}


class Lookout:
    def __init__(self, study: Study, store: Store, evaluator: Evaluator, brief: bool = False) -> None:
        self.study, self.evaluator = study, evaluator
        self.survey = Survey(store, study, {}, brief=brief)
        self.packs: dict[str, _FollowedPack] = {}
        self.analysis: Analysis | None = None
        self.analysed_at, self.analysed_left = 0.0, 0

    def look(self, queued: Mapping[str, str]) -> Analysis:
        """States and progress are current. While work goes on, scores and cost may be two minutes old."""
        survey, choices = self.survey, self.survey.choices
        survey.refresh(queued, self._changed_works())
        left = sum(not status.is_done for status in survey.statuses.values())
        # A tuning's choice gives its judged runs their ids.
        is_due = time.monotonic() - self.analysed_at > _ANALYSIS_SECONDS or survey.choices != choices
        if self.analysis is None or is_due or (left != self.analysed_left and not is_live(survey)):
            self.analysis = _KeptAnalysis(self.study, survey, self.evaluator)
            self.analysed_at, self.analysed_left = time.monotonic(), left
        return self.analysis

    def _changed_works(self) -> set[str] | None:
        """None if any may have changed."""
        statuses, is_all = self.survey.statuses, False
        for folder in pack_folders(self.survey.store):
            if folder.id not in self.packs and (pack := Pack.read(folder.file)):
                self.packs[folder.id], is_all = _FollowedPack(folder, pack), True
        works = {work for work, status in statuses.items() if status.state == "running"}
        left = {work for work, status in statuses.items() if not status.is_done}
        for followed in self.packs.values():
            if not followed.works.isdisjoint(left):
                mishaps = followed.mishaps
                works |= followed.changed_works()
                is_all |= followed.mishaps != mishaps
        return None if is_all else works
