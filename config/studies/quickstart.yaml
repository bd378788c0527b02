# Fifteen tiny runs: under two minutes on two CPU cores. `make demo` runs it.
name: quickstart
question: Does a short convolution let one layer of attention recall, and does a longer one add anything?
model: {layers: 1, width: 32, heads: 2, positions: none}
train: {steps: 300, batch_size: 32, learning_rate: 1e-2, warmup_steps: 30}
arms:
  attention:     {}
  convolution-4: {mixer: {kind: attention, convolution: 4}}
  convolution-8: {mixer: {kind: attention, convolution: 8}}
tests:
  recall: {kind: recall, trained: 2-8, held_out: 9-16, examples: 10000, familiar: 400}
rounds:
  first:
    runs:
      - {arms: [attention, convolution-4, convolution-8], tests: [recall], seeds: [0, 1, 2, 3, 4]}
hypotheses:
  convolution-helps: {round: first, arm: convolution-4, against: attention, tests: [recall], score: held_out_labels}
  longer-helps-more: {round: first, arm: convolution-8, against: convolution-4, tests: [recall], score: held_out_labels}
record: {curve_points: 6, curve_examples: 64}
