# A task in one Python file: heldout check examples/sorting.yaml
name: sorting
question: Which positions let a model sort longer lists than it was trained on?
model: {layers: 2, width: 32, heads: 2}
train: {steps: 600, learning_rate: 5e-3}
arms:
  rotary: {model: {positions: rotary}}
  none:   {model: {positions: none}}
tests:
  sorting: {kind: module, file: sorting.py, settings: {longest_held_out: 14}}
rounds:
  first:
    runs:
      - {arms: [rotary, none], tests: [sorting], seeds: [0, 1, 2, 3, 4]}
hypotheses:
  none-beats-rotary: {round: first, arm: none, against: rotary, tests: [sorting]}
