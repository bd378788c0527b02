# One shared rate, then each arm's own: snakemake --cores 2 --config study=examples/tuned-recall.yaml
name: tuned-recall
question: Does DeltaNet recall more pairs than attention with a short convolution, and does the rate decide it?
model: {layers: 1, width: 32, heads: 2, positions: none}
train: {steps: 400, batch_size: 32, warmup_steps: 40}
arms:
  attention: {mixer: {kind: attention, convolution: 4}}
  delta:     {mixer: {kind: delta_net}}
tests:
  recall: {kind: recall, trained: 2-6, held_out: 7-10, vocabulary: 32, examples: 10000, familiar: 500}
rounds:
  shared:
    runs:
      - {arms: [attention, delta], tests: [recall], seeds: [0, 1, 2, 3, 4], train: {learning_rate: 1e-3}}
  tuned:
    runs:
      - arms: [attention, delta]
        tests: [recall]
        seeds: [0, 1, 2, 3, 4]
        tune: {over: {train.learning_rate: [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]}, seeds: [100, 101], by: familiar}
hypotheses:
  at-one-rate:  {round: shared, arm: delta, against: attention, tests: [recall], rule: permutation, min_effect: 0.05}
  at-own-rates: {round: tuned, arm: delta, against: attention, tests: [recall], rule: permutation, min_effect: 0.05}
record: {curve_points: 5}
