"""What heldout does in other processes, done in the test's own, which has torch loaded already."""

import os
import pickle
import threading

import torch

from heldout.store.claims import Holder, take
from heldout.usercode import isolation
from heldout.worker.attempt import Attempt


def stay_in_process(monkeypatch, but_matching=False):
    """Returns a list, which grows by the name of each function that is asked for."""
    lock, ask, asked = threading.RLock(), isolation._ask, []

    def answer(request, seconds):
        function = pickle.loads(request)[0]
        asked.append(name := getattr(function, "__name__", None) or function.rpartition(":")[2])
        if but_matching and name not in ("typed_settings", "findings"):
            return ask(request, seconds)
        with lock:
            return isolation._answer(request)

    monkeypatch.setattr(isolation, "_ask", answer)
    return asked


def attempted(project, folder):
    pack, store = folder.read(), project.store
    for index, member in enumerate(pack.members):
        claim = take(store.attempts(member.run_id), Holder.of(os.getpid()))
        claim.end(Attempt(store, pack, index, member.run_id, claim, torch.device("cpu"), lambda: False).make())
