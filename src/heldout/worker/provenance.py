"""What a worker runs on."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from heldout.store.claims import Holder
from heldout.store.files import sha256
from heldout.store.results import Code, Provenance

_DECIDES_RESULTS = ("models", "batches", "scoring", "training", "worker")  # data is covered by its own checksums


def provenance(attempt: int, holder: Holder, code: Code, device: torch.device) -> Provenance:
    return Provenance(
        attempt=attempt,
        host=holder.host,
        job=holder.job,
        node=holder.node,
        gpu=holder.gpu,
        device=device.type,
        hardware=hardware(device),
        code=code,
        source=source_hash(),
        versions=_versions(),
    )


@cache
def source_hash() -> str:
    """Call it at start-up, before the files can be edited under a running worker."""
    package = Path(__file__).parents[1]
    files = sorted(path for folder in _DECIDES_RESULTS for path in (package / folder).rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in files))[:12]


@cache
def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("heldout", "numpy", "safetensors"):
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "not installed"
    return versions
