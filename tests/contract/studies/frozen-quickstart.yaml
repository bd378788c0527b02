# The quickstart of 57b5671, with the defaults that it relied on written out.
name: frozen-quickstart
model: {layers: 1, width: 32, heads: 2, positions: none}
train: {steps: 300, batch_size: 32, learning_rate: 1e-2, warmup_steps: 30}
arms:
  attention:     {}
  convolution-4: {mixer: {kind: attention, convolution: 4}}
  convolution-8: {mixer: {kind: attention, convolution: 8}}
tests:
  recall: {kind: recall, trained: 2-8, held_out: 9-16, examples: 10000, familiar: 400, draw: once}
rounds:
  first:
    runs:
      - {arms: [attention, convolution-4, convolution-8], tests: [recall], seeds: [0, 1, 2, 3, 4]}
record: {curve_points: 6, curve_examples: 64}
