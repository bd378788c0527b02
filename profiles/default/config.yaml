# Snakemake loads this unasked, and it overrides other profiles key by key, so it holds no more than this.
nolock: true # heldout's own lease keeps out a second controller, and lapses when its holder dies
rerun-incomplete: true
keep-going: true
