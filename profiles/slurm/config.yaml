# Shared by the slurm, a100 and h100 profiles. Accounts, partitions and node shapes belong in ../site.yaml.
executor: slurm
configfile: placement.yaml # a `config:` entry here would be erased by any --config
jobs: 1000 # the site file's max_jobs is the real cap
local-cores: 4
scheduler: greedy
latency-wait: 90 # NFS may show a new file a minute late
slurm-status-command: squeue # with sacct, a cancelled job hangs the controller
slurm-init-seconds-before-status-checks: 2
seconds-between-status-checks: 2
slurm-jobname-prefix: heldout
slurm-requeue: true
slurm-pass-command-as-script: true
slurm-logdir: .snakemake/heldout/slurm
slurm-keep-successful-logs: true # their names tell which jobs to charge
