# `heldout doctor` sends one pack through this workflow, to try the profile and Snakemake on a compute node.

import sys

from heldout.control import workflow as wiring


rule train:
    output:
        touch(wiring.PACK_ENDED),
    params:
        python=sys.executable,
        folder=wiring.PACK_FOLDER,
    shell:
        "exec {params.python:q} -m heldout.cluster.pool {params.folder}"


onstart:
    wiring.Executor(workflow)
