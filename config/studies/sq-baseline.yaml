# SQ-Transformer (Jiang, Zhou and Bansal, ACL 2024), with the settings of the authors' training scripts.
# The scripts allow 1,000,000 updates; 100,000 is our choice. A best checkpoint improves with the budget.
name: sq-baseline
question: Does SQ-Transformer reach its published score on SCAN's around right, and which settings decide that?

model: {layers: 3, width: 256, heads: 4, hidden: 512}
train:
  steps: 100_000
  batch_tokens: 4096
  learning_rate: 5e-4
  schedule: inverse_sqrt
  warmup_steps: 4000
  weight_decay: 0.1
  decay_on: all
  clip: 0
  validate_every: 1000
  validation_share: 0.2
checkpoint: best_held_out  # as the authors choose; checkpoints.csv has all three choices
record: {curve_points: 100}

arms:
  sq:    {architecture: &sq {kind: sq_transformer}}
  plain: {architecture: {<<: *sq, layer: plain}}
  sq-cogs:
    architecture:
      <<: *sq
      layer: srl
      source_classes: 32
      target_classes: 16
      straight_through: false
      moving_average: 1
      source_predictor: causal
      weights: {target_commit: 0, target_next_class: 0.1, decoder_commit: 0.01}
  no-decay:          {architecture: *sq, train: {weight_decay: 0}}
  l2-decay:          {architecture: *sq, train: {decay_as: l2}}
  matrix-decay:      {architecture: *sq, train: {decay_on: matrices}}
  beta2-0.999:       {architecture: *sq, train: {beta2: 0.999}}
  large-batches:     {architecture: *sq, train: {batch_tokens: 16384}}
  random-batches:    {architecture: *sq, train: {batch_tokens: null, batch_size: 277}}
  bfloat16:          {architecture: *sq, train: {precision: bfloat16}}
  detached-classes:  {architecture: {<<: *sq, detach_classes: true}}
  quantize-first:    {architecture: {<<: *sq, quantize_before_dropout: true}}
  no-average:        {architecture: {<<: *sq, moving_average: 1}}
  no-gate:           {architecture: {<<: *sq, gate: false}}
  no-positions:      {architecture: {<<: *sq, relative_positions: false}}
  no-encoder-terms:  {architecture: {<<: *sq, weights: {source_next_class: 0, encoder_commit: 0}}}
  no-decoder-terms:  {architecture: {<<: *sq, weights: {target_next_class: 0, decoder_commit: 0}}}
  class-keys:        {architecture: {<<: *sq, cross_keys: classes}}

# Train gives up 5% as the familiar set; the authors train on all of it.
tests:
  around-right:   {kind: scan, split: template_around_right}
  jump:           {kind: scan, split: addprim_jump, withhold_until: around-right-reproduces}
  jump-augmented: {kind: scan, split: addprim_jump, augment: 2, withhold_until: around-right-reproduces}
  cogs:           {kind: cogs, train: {weight_decay: 0}}

x-leaderboard: &leaderboard "A leaderboard's copy of the paper's table (second-hand); chosen on held-out data"
published:
  - {test: around-right, arm: sq, system: SQ-Transformer, score: 0.9963, source: *leaderboard}
  - {test: jump-augmented, arm: sq, system: SQ-Transformer, score: 0.9942, source: *leaderboard}
  - {test: cogs, arm: sq-cogs, system: SQ-Transformer, score: 0.8336, source: *leaderboard}
  - {test: jump, arm: sq, system: SQ-Transformer, score: 0.02, source: "The paper, as the front-end study's write-up reports it"}
  - {test: around-right, arm: sq, system: "The authors' code, best checkpoints", score: 0.78, source: The front-end study's write-up}
  - {test: around-right, system: "The authors' code, last checkpoints", score: 0.24, source: The front-end study's write-up}

rounds:
  reproduce:
    node: a100
    runs:
      # With a spread of 0.23 between seeds, twelve give the mean a standard error of 0.07. 16 is the authors' seed.
      - {arms: [sq, plain], tests: [around-right], seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16]}
  other-tests:
    node: a100
    runs:
      - {arms: [sq, plain], tests: [jump, jump-augmented], seeds: &five [0, 1, 2, 3, 16]}
      - {arms: [sq-cogs, plain], tests: [cogs], seeds: [0, 1, 2, 3, 10]}
  ablations:
    node: a100
    after: [reproduce]
    runs:
      - arms: &ablations
          [no-decay, l2-decay, matrix-decay, beta2-0.999, large-batches, random-batches, bfloat16, detached-classes,
           quantize-first, no-average, no-gate, no-positions, no-encoder-terms, no-decoder-terms, class-keys]
        tests: [around-right]
        seeds: *five

x-around: &around {round: reproduce, tests: [around-right]}
hypotheses:
  around-right-reproduces: {<<: *around, arm: sq, reaches: 0.95}
  it-holds-at-the-last-checkpoint: {<<: *around, arm: {arm: sq, checkpoint: last}, reaches: 0.95}
  sq-beats-its-backbone: {<<: *around, arm: sq, against: plain, rule: permutation, min_effect: 0.05}
  choosing-on-held-out-flatters:
    {<<: *around, arm: sq, against: {arm: sq, checkpoint: best_familiar}, rule: permutation, min_effect: 0.05}
  some-setting-does-better:
    {<<: *around, round: [reproduce, ablations], arm: *ablations, against: sq, rule: permutation, exploratory: true}
