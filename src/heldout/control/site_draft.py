"""Draft a site file from what Slurm says of its cluster."""

import getpass
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from heldout.cluster import partitions, slurm
from heldout.cluster.partitions import Nodes
from heldout.errors import HeldoutError
from heldout.study.site import Place

_HEADING = """\
# Drafted from sinfo and scontrol, which do not show the rules that a site applies as a job is submitted.
# Compare it with your site's guide, remove the kinds of node that you will not use, and type `heldout doctor`.
"""
_CARD = r"a100|h100|h200|b200|v100|l40s?|a40|mi\d+[a-z]?"


def draft_site() -> str:
    if not slurm.is_installed():
        raise HeldoutError("Slurm's sbatch is not on this machine. Draft the site file on a login node.")
    every = partitions.nodes()
    limits = {name: partitions.settings_of(name) for name in {nodes.partition for nodes in every}}
    usable = [nodes for nodes in every if limits[nodes.partition].get("State") == "UP"]
    usable.sort(key=lambda nodes: _preference(nodes, limits[nodes.partition]))
    kinds: dict[str, tuple[Nodes, list[str]]] = {}  # each with the other partitions that have such nodes
    for nodes in (nodes for nodes in usable if nodes.gpus):
        first, others = kinds.setdefault(_name(nodes), (nodes, []))
        others += {nodes.partition} - {first.partition, *others}
    if not kinds:
        raise HeldoutError("sinfo shows no partition with GPUs. Start from an example in profiles/sites.")
    lines = [*_account(), "nodes:"]
    for name, (nodes, others) in kinds.items():
        key = f"  {json.dumps(name) if name[0].isdigit() else name}:"
        lines.append(f"{key} # also in {', '.join(others)}" if others else key)
        mates, allowed = [other for other in every if other.partition == nodes.partition], limits[nodes.partition]
        lines += (f"    {line}" for line in (*_place(nodes, allowed), *_gpus(nodes, mates, allowed)))
    if cpu := next((nodes for nodes in usable if not nodes.gpus), None):
        lines += ["cpu_nodes:", *(f"  {line}" for line in _place(cpu, limits[cpu.partition]))]
        if _is_whole(limits[cpu.partition]):
            lines.append("  allocation: whole")
    return _HEADING + "\n".join(lines) + "\n"


def _preference(nodes: Nodes, limits: dict[str, str]) -> tuple[bool, bool, bool, int]:
    """First a partition that allows hours, does not cancel jobs, is the default, and is large."""
    is_short = partitions.minutes_in(limits.get("MaxTime", "")) < 120
    return is_short, "CANCEL" in limits.get("PreemptMode", ""), limits.get("Default") != "YES", -nodes.count


def _name(nodes: Nodes) -> str:
    """The card's, since the shipped studies ask for a100 and h100."""
    card = re.search(_CARD, " ".join([*nodes.gpus, *nodes.features, nodes.partition]).lower())
    return card[0] if card else next(iter(nodes.gpus)) or nodes.partition


def _account() -> list[str]:
    with suppress(slurm.SlurmError, OSError, KeyError):
        asked = ("show", "associations", f"user={getpass.getuser()}", "format=account")
        accounts = sorted(set(slurm.call("sacctmgr", "--noheader", "--parsable2", *asked).split()))
        if len(accounts) == 1:
            return [f"account: {accounts[0]}"]
        if accounts:
            return [f"# account: one of {', '.join(accounts)}"]
    return ["# account: my-project"]


def _place(nodes: Nodes, limits: dict[str, str]) -> Iterator[str]:
    most = limits.get("MaxCPUsPerNode", "")
    yield f"partition: {nodes.partition}"
    yield f"cores: {max(1, min(nodes.cpus, int(most) if most.isdigit() else nodes.cpus) // nodes.threads_per_core)}"
    if nodes.threads_per_core > 1:
        yield f"threads_per_core: {nodes.threads_per_core}"
    minutes = partitions.minutes_in(limits.get("MaxTime", ""))
    if minutes < Place.model_fields["max_minutes"].default:
        yield f"max_minutes: {max(1, math.floor(minutes))}"


def _gpus(nodes: Nodes, mates: list[Nodes], limits: dict[str, str]) -> Iterator[str]:
    kind, number = next(iter(nodes.gpus.items()))
    yield f"gpus: {number}"
    others = [other for other in mates if other.gpus and _name(other) != _name(nodes)]
    if kind:
        yield f"gpu_type: {kind}"
    elif own := sorted(set(nodes.features).difference(*(other.features for other in others))) if others else []:
        yield f"constraint: {own[0]}"
    yield "allocation: whole" if _is_whole(limits) else "allocation: shared # or whole, to ask for all of a node"


def _is_whole(limits: dict[str, str]) -> bool:
    return limits.get("OverSubscribe") == "EXCLUSIVE" or limits.get("Exclusive") == "NODE"
