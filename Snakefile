# Run studies from file to verdict. The options are in config/config.yaml.

import sys

from snakemake.utils import min_version

from heldout.control import workflow as wiring

min_version("9.27")

INVOCATION = wiring.Invocation(workflow, config)


rule all:
    input:
        INVOCATION.everything,
    localrule: True


include: "workflow/rules/training.smk"
include: "workflow/rules/tables.smk"


onstart:
    INVOCATION.start()


onsuccess:
    INVOCATION.finish(succeeded=True)


onerror:
    INVOCATION.finish(succeeded=False)
