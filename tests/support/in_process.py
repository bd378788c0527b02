"""What heldout does in other processes, done in the test's own, which has torch loaded already."""

import json
import os
from dataclasses import asdict

import torch

from heldout.control import module_tests
from heldout.models import counting
from heldout.models.user_module import _inspect
from heldout.scoring.conformance import findings
from heldout.specs import user_module
from heldout.store.claims import Holder, take
from heldout.study import matching
from heldout.study.runs import RunSettings
from heldout.worker.attempt import Attempt


def stay_in_process(monkeypatch, but_matching=False):
    monkeypatch.setattr(user_module, "_typed_settings", lambda r: _inspect(user_module.UserModule(**r))["settings"])
    monkeypatch.setattr(module_tests, "ask", lambda _, run, seconds: asdict(findings(RunSettings(**run))))
    if not but_matching:
        monkeypatch.setattr(matching, "_by_building", lambda r: counting.answer(json.loads(json.dumps(r)))["value"])


def attempted(project, folder):
    pack, store = folder.read(), project.store
    for index, member in enumerate(pack.members):
        claim = take(store.attempts(member.run_id), Holder.of(os.getpid()))
        claim.end(Attempt(store, pack, index, member.run_id, claim, torch.device("cpu"), lambda: False).make())
