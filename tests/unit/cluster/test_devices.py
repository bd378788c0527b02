"""The GPUs and cores that a pool gives its workers."""

import os
import signal

import pytest
from support import line

from heldout.cluster import machines
from heldout.cluster.pool import Pool
from heldout.store.files import write_bytes


@pytest.mark.parametrize(
    ("driver", "given", "gpus", "last_worker"),
    [
        ("kfd", {"ROCR": "4,5"}, ["4", "5"], {"ROCR": "5"}),
        ("kfd", {"ROCR": "4,5", "CUDA": "4,5"}, ["4", "5"], {"ROCR": "5"}),
        ("kfd", {"ROCR": "4,5,6", "CUDA": "0,1"}, ["0", "1"], {"ROCR": "4,5,6", "CUDA": "1"}),
        ("kfd", {"ROCR": "4,5", "HIP": "0,1"}, ["0", "1"], {"ROCR": "4,5", "HIP": "1"}),
        ("nvidiactl", {"ROCR": "4,5", "CUDA": "4,5"}, ["4", "5"], {"ROCR": "4,5", "CUDA": "5"}),
        ("none", {"ROCR": "4,5", "CUDA": "4,5"}, ["4", "5"], {"ROCR": "4,5", "CUDA": "5"}),
    ],
)
def test_each_worker_is_shown_its_own_gpu(tmp_path, monkeypatch, driver, given, gpus, last_worker):
    (tmp_path / driver).touch()
    monkeypatch.setattr(machines, "_DEVICES", tmp_path)
    monkeypatch.setattr(os, "environ", {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()})
    assert machines.visible_gpus() == gpus
    assert machines.environment_for(gpus[-1]) == {f"{name}_VISIBLE_DEVICES": v for name, v in last_worker.items()}
    assert machines.environment_for(None)["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(("per_core", "threads", "slots"), [(1, 2, 4), (2, 2, 2), (2, 1, 8)])
def test_on_cpus_the_threads_of_a_run_get_whole_cores(project, tmp_path, monkeypatch, per_core, threads, slots):
    for cpu in range(8):
        write_bytes(tmp_path / f"cpu{cpu}/topology/thread_siblings_list", str(cpu // per_core).encode())
    monkeypatch.setattr(machines, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    project.write(rounds__first__runs=[line(seeds=range(8))], hypotheses=None, train__threads=threads)
    (folder,) = project.packs(cores=8)
    assert len(Pool(folder)._slot_gpus()) == slots
    if per_core > 1:
        assert "The 8 CPUs here are hardware threads of 4 cores" in folder.pool_log.read_text()
