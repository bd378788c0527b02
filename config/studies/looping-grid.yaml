# Small enough for one node, or for a few CPU hours.
name: looping-grid
question: Does looping the middle layers help with combinations held out of training?
model: {layers: 3, width: 96, heads: 4}
train: {steps: 4000, batch_size: 64, learning_rate: 2e-3}
arms:
  standard:         {}
  standard-matched: {model: {layers: 4}}  # the compute of two passes
  abbie-c:          {depth: {kind: abbie_c}}
  abbie-d:          {depth: {kind: abbie_d}}
  recurrent:        {depth: {kind: recurrent, sampled: true}}
tests:
  pairs: {kind: grid_pairs, max_steps: 3}
  roles: {kind: grid_roles, max_steps: 3}
measures: {passes: [1, 2, 4, 8, 32], adaptive_exit: [5e-4], convergence: true}
rounds:
  first:
    runs:
      - {arms: [standard, standard-matched, abbie-c, abbie-d, recurrent], tests: [pairs, roles], seeds: [0, 1, 2, 3, 4]}
x-rule: &rule {round: first, tests: [pairs, roles], wins_needed: 1, rule: permutation, min_effect: 0.05, familiar_floor: 0.9}
hypotheses:
  looping-helps-at-equal-compute: {<<: *rule, arm: abbie-d, against: standard-matched, familiar_within: 0.02}
  more-passes-help: {<<: *rule, arm: {arm: abbie-d, passes: 8}, against: abbie-d}
