"""Every key that docs/settings.md offered at 57b5671 can still be written."""

import json
from pathlib import Path

import pytest
import yaml

KEYS = Path(__file__).parent / "settings_keys.txt"


def offered(schema, node, path="", above=()):
    """Each key as `path.key`, and each of its choices as `path.key=choice`. `(name)` is a kind, and `*` any name."""
    if not isinstance(node, dict):
        return
    if "$ref" in node and node["$ref"] not in above:
        yield from offered(schema, schema["$defs"][node["$ref"].split("/")[-1]], path, (*above, node["$ref"]))
    for other in [*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", []), node.get("items")]:
        yield from offered(schema, other, path, above)
    yield from offered(schema, node.get("additionalProperties"), f"{path}.*", above)
    yield from (f"{path}={choice}" for choice in node.get("enum", []))
    keys = node.get("properties", {})
    kind = keys.get("kind", {})
    kinds = [kind["const"]] if "const" in kind else kind.get("enum", [])
    for table in [path, *(f"{path}({name})" for name in kinds)]:
        for key, value in keys.items():
            yield f"{table}.{key}"
            yield from offered(schema, value, f"{table}.{key}", above)


def frozen():
    for line in KEYS.read_text().splitlines():
        if not line.startswith("#"):
            table, keys = line.split(": ")
            yield from (f"{table}.{key}" for key in keys.split())


def test_the_schema_still_has_every_key_and_choice(untrained):
    schema = json.loads((untrained / "workflow/study.schema.json").read_text())
    keys = set(frozen())
    assert "study.arms.*.mixer(attention).window" in keys
    assert sorted(keys - set(offered(schema, schema, "study"))) == []


NODES = {
    "partition": "small",
    "cores": 32,
    "threads_per_core": 2,
    "memory_gb": 64,
    "account": "other",
    "qos": "normal",
    "reservation": "ours",
    "constraint": "fast",
    "sbatch": ["--hint=nomultithread"],
    "allocation": "shared",
    "max_minutes": 120,
}
GPU_NODES = NODES | {
    "gpus": 4,
    "gpu_type": "a100",
    "gpu_option": "gres",
    "gpu_memory_gb": 40,
    "runs_per_gpu": 2,
    "mps": True,
    "tflops": 100,
    "setup": ["true"],
    "launcher": "env",
}
SITE = {
    "account": "project",
    "qos": "normal",
    "reservation": "ours",
    "sbatch": ["--hint=nomultithread"],
    "device": "cuda",
    "setup": ["true"],
    "launcher": "env",
    "python": "python",
    "max_jobs": 10,
    "pack_minutes": 30,
    "nodes": {
        "a100": GPU_NODES,
        "h100": {"gpus": 4, "cores": 64, "memory_gb": "none", "allocation": "whole", "gpu_option": "gpus-per-node"},
        "other": {"gpus": 1, "cores": 8, "gpu_option": "gpus"},
    },
}


@pytest.mark.parametrize(
    ("more", "code"),
    [({"cpu_nodes": NODES}, 0), ({"report_partition": "small", "device": "cpu"}, 0), ({"acount": "project"}, 2)],
)
def test_a_site_file_takes_every_key_and_no_other(untrained, more, code):
    (untrained / "site.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(SITE | more))))
    ended = untrained.heldout("check", "known.yaml", "--site", "site.yaml", code=code)
    assert ("acount" if code else "is valid") in ended.text
