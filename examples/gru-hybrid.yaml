name: gru-hybrid
question: Does a GRU below attention help with unseen combinations?
model: {layers: 2, width: 32, heads: 2}
train: {steps: 300, batch_size: 32, learning_rate: 3e-3}
arms:
  attention: {}
  hybrid:
    mixer: [{kind: module, file: gru_mixer.py, files: [gru_helpers.py]}, {kind: attention}]
tests:
  roles: {kind: grid_roles, programs: 2000, familiar: 200, max_steps: 2}
rounds:
  first: {runs: [{arms: [attention, hybrid], tests: [roles], seeds: [0, 1, 2, 3, 4]}]}
hypotheses:
  hybrid-is-better: {round: first, arm: hybrid, against: attention, tests: [roles]}
