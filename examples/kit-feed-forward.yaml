# snakemake --cores 2 --config study=examples/kit-feed-forward.yaml
name: kit-feed-forward
question: Does a feed-forward layer built from a sparse kit beat a dense one with as many parameters?
model: {layers: 2, width: 64, heads: 4, hidden: 256}
train: {steps: 2000, batch_size: 64, learning_rate: 3e-3}
arms:
  dense: {}
  kit: {feed_forward: {kind: module, file: kit_feed_forward.py, settings: {parts: 256, active: 8}}}
tests:
  roles: {kind: grid_roles, programs: 20000, max_steps: 3}
rounds:
  first:
    runs:
      - {arms: [dense, kit], tests: [roles], seeds: [0, 1, 2, 3, 4]}
hypotheses:
  kit-beats-dense:
    {round: first, arm: kit, against: dense, tests: [roles], rule: permutation, min_effect: 0.05, familiar_within: 0.02}
