"""What a pack runs on: a kind of node of a cluster, or this machine."""

import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from heldout.cluster import requests
from heldout.cluster.estimates import Speed
from heldout.errors import HeldoutError
from heldout.store.packs import LOCAL
from heldout.store.requests import Request
from heldout.study.fitting import LARGEST_GPU_GB
from heldout.study.site import Device, NodeKind, Site

_DATA_SECONDS = 60  # that a job for data takes besides its work
_LARGEST_NODE_GB = 4000
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_DEVICES, _CPUS = Path("/dev"), Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Machine:
    name: str
    device: Device
    gpus: int
    cores: int
    site: Site | None = None

    @classmethod
    def local(cls, cores: int, device: Device | None) -> "Machine":
        gpus = 0 if device == "cpu" else len(visible_gpus())
        if device == "cuda" and not gpus:
            raise HeldoutError("device=cuda, but this machine shows no GPU. Leave it out to train on the CPU.")
        return cls(LOCAL, "cuda" if gpus else "cpu", gpus, cores)

    @classmethod
    def of_site(cls, site: Site, name: str, device: Device | None = None) -> "Machine":
        return cls(name, device or site.device, site.nodes[name].gpus, site.nodes[name].cores, site)

    @property
    def kind(self) -> NodeKind | None:
        return self.site.nodes[self.name] if self.site else None

    @property
    def runs_per_gpu(self) -> int:
        return self.kind.runs_per_gpu if self.kind else 1

    @property
    def launcher(self) -> str | None:
        return self.kind.launcher or self.site.launcher if self.site and self.kind else None

    def speed(self) -> Speed:
        tflops = self.kind.tflops if self.kind else NodeKind.model_fields["tflops"].default
        return Speed(self.device, tflops, self.runs_per_gpu)

    def slots(self, threads: int, ranks: int = 1) -> int:
        """Runs at a time, if each takes `ranks` GPUs."""
        by_cores = max(1, self.cores // (threads * ranks))
        by_gpus = self.gpus * self.runs_per_gpu if ranks == 1 else max(1, self.gpus // ranks)
        if self.device == "cuda":
            return by_gpus
        return min(by_gpus, by_cores) if self.gpus else by_cores

    def nodes(self, ranks: int) -> int:
        if ranks <= self.gpus or not self.gpus:
            return 1
        if not self.site:
            raise HeldoutError(f"A run asks for {ranks} GPUs, and this machine has {self.gpus}. Lower train.gpus.")
        if ranks % self.gpus:
            raise HeldoutError(
                f"A run asks for {ranks} GPUs: not whole {self.name} nodes of {self.gpus}. Change train.gpus."
            )
        if self.launcher:  # the first rank starts the others with srun, which a container does not have
            raise HeldoutError(
                f"A run asks for {ranks} GPUs, but with a launcher it must fit on one {self.name} node of {self.gpus}. "
                "Lower train.gpus, or remove launcher from the site file."
            )
        return ranks // self.gpus

    def shape(self, slots: int, seconds: float, ranks: int = 1) -> dict[str, Any]:
        """The fields of a Pack that say where it runs."""
        request = self._request(slots, seconds, ranks) if self.site else None
        return {
            "node": self.name,
            "device": self.device,
            "slots": slots,
            "ranks": ranks,
            "seconds": seconds,
            "gpus": request.gpus if request else self.gpus,
            "cores": request.cores if request else self.cores,
            "request": request,
            "mps": bool(self.kind and self.kind.mps) and self.device == "cuda",
            "setup": (*self.site.setup, *self.kind.setup) if self.site and self.kind else (),
            "launcher": self.launcher,
            "python": self.site and self.site.python,
        }

    def shape_for_data(self, cpu_seconds: float) -> dict[str, Any]:
        """For a job that makes a data set. Without cpu_nodes it asks as one run would, since a GPU may be required."""
        assert self.site
        place = self.site.cpu_nodes
        seconds = _DATA_SECONDS + cpu_seconds / min(requests.DATA_CORES, place.cores if place else self.cores)
        if not place:
            return shape_without_runs(self.name, self._request(1, seconds, 1), seconds)
        request = requests.without_gpu(self.site, place, requests.DATA_CORES, requests.time_limit(place, seconds))
        return shape_without_runs(requests.CPU_NODES, request, seconds)

    def memory(self) -> tuple[float, str, str]:
        """The most gigabytes that one run can have, where that is, and what else could be changed."""
        kind = self.kind
        if kind and self.device == "cuda" and kind.gpu_memory_gb:
            if kind.runs_per_gpu == 1:
                return kind.gpu_memory_gb, f"a GPU of {self.name}", ""
            share = kind.gpu_memory_gb / kind.runs_per_gpu
            return share, f"its share of a GPU of {self.name}", ", or lower runs_per_gpu"
        if self.device == "cuda":
            return LARGEST_GPU_GB, "the largest GPU", ""
        if kind:
            return (kind.memory_gb if isinstance(kind.memory_gb, int) else _LARGEST_NODE_GB), f"a {self.name} node", ""
        return psutil.virtual_memory().total / 1e9, "this machine", ", or run it on a cluster"

    def _request(self, slots: int, seconds: float, ranks: int) -> Request:
        assert self.site and self.kind
        nodes = self.nodes(ranks)
        workers = slots * ranks // nodes  # on each node
        gpus = workers if ranks > 1 else math.ceil(slots / self.kind.runs_per_gpu)
        return requests.for_workers(self.site, self.kind, workers, gpus, nodes, seconds)


def shape_without_runs(node: str, request: Request, seconds: float) -> dict[str, Any]:
    """The fields of a Pack for a job that starts no worker."""
    size = {"gpus": request.gpus, "cores": request.cores, "slots": 0, "members": ()}
    return {"node": node, "device": "cpu", "request": request, "seconds": seconds, **size}


def own_cores() -> tuple[int, int]:
    """The cores that this process may use, and how many of their hardware threads."""
    try:
        threads = os.sched_getaffinity(0)
        return len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_text() for n in threads}), len(threads)
    except (AttributeError, OSError):  # only Linux tells
        return (os.cpu_count() or 1,) * 2


def _gpu_variable() -> str:
    """The one that lists this process's GPUs. On AMD's, the other two count within ROCR's list, and HIP's wins.

    Unless a site says which make it has, Slurm sets both CUDA's and ROCR's, to the same list.
    """
    given = os.environ
    if not (_DEVICES / "nvidiactl").exists() and ((_DEVICES / "kfd").exists() or _CUDA not in given):
        if _HIP in given:
            return _HIP
        if _ROCR in given and given.get(_CUDA) in (None, given[_ROCR]):
            return _ROCR
    return _CUDA


def environment_for(gpu: str | None) -> dict[str, str]:
    """This process's, changed to show only those entries of `visible_gpus`."""
    return {name: value for name, value in os.environ.items() if name != _CUDA} | showing(gpu)


def showing(gpu: str | None) -> dict[str, str]:
    return {_gpu_variable() if gpu else _CUDA: gpu or ""}


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, found without importing torch."""
    if (named := os.environ.get(_gpu_variable())) is not None:
        return [gpu for gpu in named.split(",") if gpu.strip() not in ("", "-1", "NoDevFiles")]
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listed.splitlines()))]
