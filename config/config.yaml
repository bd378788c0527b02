# Defaults for `snakemake --config KEY=VALUE` and for heldout's flags; docs/cluster.md lists every key.
study: [front-ends]
results: results
site: profiles/site.yaml
