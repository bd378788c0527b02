rule evaluate:
    """Check new predictions against the answers."""
    input:
        INVOCATION.ended_packs,
    output:
        touch(wiring.EVALUATED),
    log:
        f"{wiring.EVALUATED}.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        python=sys.executable,
        brief=wiring.BRIEF,
    shell:
        "{params.python:q} -m heldout.control.steps evaluate {params.brief} >{log} 2>&1"


rule aggregate:
    """Write the scores, verdicts, cost and report."""
    input:
        wiring.EVALUATED,
    output:
        touch(wiring.AGGREGATED),
    log:
        f"{wiring.AGGREGATED}.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        python=sys.executable,
        brief=wiring.BRIEF,
    shell:
        "{params.python:q} -m heldout.control.steps aggregate {params.brief} >{log} 2>&1"
