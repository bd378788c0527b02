rule data:
    """Make one data set, on the login node."""
    output:
        touch(wiring.DATA_READY),
    log:
        f"{wiring.DATA_READY}.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        python=sys.executable,
        brief=wiring.BRIEF,
    shell:
        "{params.python:q} -m heldout.control.steps data {params.brief} {wildcards.data} >{log} 2>&1"


rule train:
    """Run one pack with a pool of workers. The runs' results are not outputs: a failure would delete them."""
    input:
        INVOCATION.prerequisites,
    output:
        touch(wiring.PACK_ENDED),
    log:
        f"{wiring.PACK_FOLDER}/output.log",
    conda:
        "../../envs/environment.yaml"
    threads: INVOCATION.threads
    resources:
        **INVOCATION.resources(),
    params:
        python=sys.executable,
        folder=INVOCATION.pack_folder,
    shell:
        "exec {params.python:q} -m heldout.cluster.pool {params.folder} >{log} 2>&1"
