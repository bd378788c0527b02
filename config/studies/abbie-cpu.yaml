# The abbie study at a size for two CPU cores. It shows the mechanisms, and says nothing about 200M parameters.
# Put tinyshakespeare.txt (github.com/karpathy/char-rnn, data/tinyshakespeare/input.txt) in a folder data/ at the root.
name: abbie-cpu
question: Does a tiny looped transformer model Shakespeare's bytes better than a standard one?
model: {layers: 3, width: 48, heads: 3, hidden: 128, activation: swiglu, norm: rms, positions: rotary, tied: true}
train: {tokens: 400_000, batch_size: 16, learning_rate: 5e-3, warmup_steps: 50, decay_share: 0.2, decay_shape: cosine, beta2: 0.95}
arms:
  standard:          {}
  standard-matched:  {model: {layers: 4}}
  abbie-c:           {depth: {kind: abbie_c}}
  abbie-d:           {depth: {kind: abbie_d}}
  recurrent-fixed:   {depth: {kind: recurrent}}
  recurrent-sampled: {depth: {kind: recurrent, sampled: true}}
tests:
  shakespeare: {kind: text, corpus: ../../data/tinyshakespeare.txt, context: 48, held_out_tokens: 10_000}
measures: {passes: [1, 2, 4, 8, 32], adaptive_exit: [5e-4], convergence: true}
record: {curve_points: 8, curve_examples: 64}
rounds:
  first:
    runs:
      - arms: [standard, standard-matched, abbie-c, abbie-d, recurrent-fixed, recurrent-sampled]
        tests: [shakespeare]
        seeds: [0, 1, 2, 3, 4]
x-rule: &rule {round: first, tests: [shakespeare], rule: permutation, score: perplexity}
hypotheses:
  d-beats-standard: {<<: *rule, arm: abbie-d, against: standard}
  d-beats-standard-at-equal-compute: {<<: *rule, arm: abbie-d, against: standard-matched}
  eight-passes-beat-two: {<<: *rule, arm: {arm: abbie-d, passes: 8}, against: abbie-d}
  step-keeps-shrinking-more-than-untrained: &shrinking
    <<: *rule
    score: direction_step
    arm: {from: {arm: abbie-d, passes: 8}, to: {arm: abbie-d, passes: 32}}
    against: {from: {arm: abbie-d, passes: 8, untrained: true}, to: {arm: abbie-d, passes: 32, untrained: true}}
    note: Read literally, AbbIE-D's direction converges for any weights, so it must beat a control.
  step-keeps-shrinking-more-than-in-abbie-c:
    <<: *shrinking
    against: {from: {arm: abbie-c, passes: 8}, to: {arm: abbie-c, passes: 32}}
