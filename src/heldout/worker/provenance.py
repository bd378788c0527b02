"""What a worker runs on."""

import platform
from collections.abc import Iterable
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from heldout.settings.kinds import Kind
from heldout.store.claims import Holder
from heldout.store.code_hash import outside_hash, source_hash
from heldout.store.results import Code, Provenance


def provenance(
    attempt: int, holder: Holder, code: Code, device: torch.device, kinds: Iterable[Kind] = ()
) -> Provenance:
    return Provenance(
        attempt=attempt,
        host=holder.host,
        job=holder.job,
        node=holder.node,
        gpu=holder.gpu,
        device=device.type,
        hardware=hardware(device),
        code=code,
        source="+".join([source_hash(), *(outside_hash(type(one)) for one in kinds if not one.is_built_in())]),
        versions=_versions(),
    )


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
