# Looped transformers (AbbIE, arXiv 2507.08567), with the seeds and baselines that a review of it asked for.
# The paper's shapes, data, tokenizer and optimizer settings are not known. All of these are our stand-ins.
name: abbie
question: >-
  Does a transformer that loops its middle layers model text better than a standard one, and does it go on
  improving with more passes than it was trained with? (Shapes, data and settings are stand-ins for the paper's.)

model: {layers: 26, activation: swiglu, norm: rms, positions: rotary, tied: true}
train:
  tokens_per_parameter: 20
  batch_size: 256
  gpus: 4
  micro_batches: 32
  learning_rate: 6e-4
  warmup_steps: 500
  decay_share: 0.2
  decay_shape: cosine
  beta2: 0.95
  precision: bfloat16

arms:
  standard:          {}
  standard-matched:  {model: {layers: 48}}  # 2 + 2 x 22 + 2: the compute of two passes
  abbie-c:           {depth: {kind: abbie_c, head: 2, tail: 2, passes: 2}}
  abbie-d:           {depth: {kind: abbie_d, head: 2, tail: 2, passes: 2}}
  # Read literally, the state doubles each pass, which switches the Tail off. A norm before the Tail keeps it on.
  abbie-d-norm:      {depth: {kind: abbie_d, head: 2, tail: 2, passes: 2, reading: norm_before_tail}}
  recurrent-fixed:   {depth: {kind: recurrent, head: 2, tail: 2, passes: 2}}
  # A step may draw many passes, and keeps the activations of up to 8.
  recurrent-sampled: {depth: {kind: recurrent, head: 2, tail: 2, passes: 2, sampled: true}, train: {micro_batches: 64}}

x-text: &text
  kind: text
  corpus: {hub: HuggingFaceFW/fineweb-edu, revision: 87f09149ef4734204d70ed1d046ddc9ca3f2b8f9, path: sample/10BT/*.parquet}
  tokenizer: {hub: HuggingFaceTB/SmolLM2-135M, revision: 93efa2f097d58c2a74874c7e644dbc9b0cee75a2, path: tokenizer.json}
  vocabulary: 49152
  context: 2048
  max_tokens: 7_000_000_000

tests:
  200M: {<<: *text, model: {width: 768, heads: 12, kv_heads: 4, hidden: 2048}}
  350M: {<<: *text, model: {width: 1024, heads: 16, kv_heads: 4, hidden: 2816}}

measures:
  passes: [1, 2, 4, 8, 32]
  adaptive_exit: [5e-3, 5e-4]
  convergence: true
  zero_shot:
    hellaswag: {hub: Rowan/hellaswag, revision: 218ec52e09a7e7462a5400043bb9a69a41d06b76, path: data/validation-00000-of-00001.parquet}
    lambada_openai: {hub: EleutherAI/lambada_openai, revision: 900124bf3b8235c6daf21033af9948b3f07346c4, path: data/lambada_test.jsonl}
    arc_easy: {hub: allenai/ai2_arc, revision: 210d026faf9955653af8916fad021475a3f00453, path: ARC-Easy/test-00000-of-00001.parquet}
    commonsense_qa: &csqa {hub: tau/commonsense_qa, revision: 94630fe30dad47192a8546eb75f094926d47e155, path: data/validation-00000-of-00001.parquet}
    commonsense_qa_cloze: *csqa

record: {checkpoint_seconds: 900, curve_examples: 64}

rounds:
  small:
    node: h100
    runs:
      - arms: [standard, standard-matched, abbie-c, abbie-d, abbie-d-norm, recurrent-fixed, recurrent-sampled]
        tests: [200M]
        seeds: [0, 1, 2, 3, 4]
  large:
    node: h100
    after: [small]
    # The paper finds gains from more passes mainly at 350M, so any of its claims at 200M is enough to go on.
    only_if: [beats-standard, d-four-passes, norm-four-passes]
    runs:
      - {arms: [standard, standard-matched, abbie-d, abbie-d-norm, recurrent-sampled], tests: [350M], seeds: [0, 1, 2, 3, 4]}

# Each size is judged by itself. The smallest effects that count are our choice, made before any run: 0.2 in
# perplexity, a point of accuracy, and a hundredth in the step of a unit vector.
x-small: &small {round: small, tests: [200M], rule: permutation}
x-large: &large {round: large, tests: [350M], rule: permutation}
x-perplexity: &perplexity {<<: *small, score: perplexity, min_effect: 0.2}
x-hellaswag: &hellaswag {<<: *small, score: hellaswag.acc_norm, min_effect: 0.01}
x-lambada: &lambada {<<: *small, score: lambada_openai.acc, min_effect: 0.01}
x-arc: &arc {<<: *small, score: arc_easy.acc, min_effect: 0.01}
x-csqa: &commonsense {<<: *small, score: commonsense_qa.acc, min_effect: 0.01}
x-step: &step
  <<: *small
  score: direction_step
  min_effect: 0.01
  note: Objection 4. The step shrinks for any weights, so it must shrink more than in a control, by one common measure.
x-at:
  - &d8 {arm: abbie-d, passes: 8}
  - &norm8 {arm: abbie-d-norm, passes: 8}
  - &either [abbie-d, abbie-d-norm]
x-over-standard: &over-standard {arm: [*d8, *norm8], against: standard, note: "Objection 2: the gains on benchmarks."}
x-d-eight: &d-eight {arm: *d8, against: abbie-d, note: &third "Objection 3: gains from more passes, on five seeds."}
x-norm-eight: &norm-eight {arm: *norm8, against: abbie-d-norm, note: *third}
x-shrinking:
  - &d-shrinks {from: abbie-d, to: *d8}
  - &norm-shrinks {from: abbie-d-norm, to: *norm8}
  - &d-goes-on {from: *d8, to: {arm: abbie-d, passes: 32}}
  - &norm-goes-on {from: *norm8, to: {arm: abbie-d-norm, passes: 32}}

hypotheses:
  beats-standard: &beats-standard
    <<: *perplexity
    arm: *either
    against: standard
    note: "Objection 5: the gain in perplexity, with its interval."
  beats-standard-at-equal-compute: &equal-compute {<<: *beats-standard, against: standard-matched}

  sampling-saves-recurrent-depth:
    <<: *perplexity
    arm: {arm: recurrent-sampled, passes: 8}
    against: {arm: recurrent-fixed, passes: 8}
    note: Objection 1. Does the baseline collapse at other r only because it was trained at one?
  beats-recurrent-depth: &recurrent
    <<: *perplexity
    arm: [*d8, *norm8]
    against: {arm: recurrent-sampled, passes: 8}
    note: Objection 1. The baseline is trained as its authors did, with a sampled r.

  beats-standard-on-hellaswag: &s1 {<<: [*over-standard, *hellaswag]}
  beats-standard-on-lambada: &s2 {<<: [*over-standard, *lambada]}
  beats-standard-on-arc: &s3 {<<: [*over-standard, *arc]}
  beats-standard-on-commonsense-qa: &s4 {<<: [*over-standard, *commonsense]}

  d-four-passes: &d0 {<<: [*d-eight, *perplexity], arm: {arm: abbie-d, passes: 4}}
  d-eight-passes-on-hellaswag: &d1 {<<: [*d-eight, *hellaswag]}
  d-eight-passes-on-lambada: &d2 {<<: [*d-eight, *lambada]}
  d-eight-passes-on-arc: &d3 {<<: [*d-eight, *arc]}
  d-eight-passes-on-commonsense-qa: &d4 {<<: [*d-eight, *commonsense]}
  norm-four-passes: &n0 {<<: [*norm-eight, *perplexity], arm: {arm: abbie-d-norm, passes: 4}}
  norm-eight-passes-on-hellaswag: &n1 {<<: [*norm-eight, *hellaswag]}
  norm-eight-passes-on-lambada: &n2 {<<: [*norm-eight, *lambada]}
  norm-eight-passes-on-arc: &n3 {<<: [*norm-eight, *arc]}
  norm-eight-passes-on-commonsense-qa: &n4 {<<: [*norm-eight, *commonsense]}

  step-shrinks-more-than-in-abbie-c:
    <<: *step
    arm: [*d-shrinks, *norm-shrinks]
    against: {from: abbie-c, to: {arm: abbie-c, passes: 8}}
  step-keeps-shrinking-more-than-in-abbie-c:
    <<: *step
    min_effect: 0.001  # the steps are already small at r = 8
    arm: [*d-goes-on, *norm-goes-on]
    against: {from: {arm: abbie-c, passes: 8}, to: {arm: abbie-c, passes: 32}}
  d-step-shrinks-more-than-untrained:
    <<: *step
    arm: *d-shrinks
    against: {from: {arm: abbie-d, untrained: true}, to: {<<: *d8, untrained: true}}
  d-step-keeps-shrinking-more-than-untrained:
    <<: *step
    min_effect: 0.001
    arm: *d-goes-on
    against: {from: {<<: *d8, untrained: true}, to: {arm: abbie-d, passes: 32, untrained: true}}
  norm-step-shrinks-more-than-untrained:
    <<: *step
    arm: *norm-shrinks
    against: {from: {arm: abbie-d-norm, untrained: true}, to: {<<: *norm8, untrained: true}}
  norm-step-keeps-shrinking-more-than-untrained:
    <<: *step
    min_effect: 0.001
    arm: *norm-goes-on
    against: {from: {<<: *norm8, untrained: true}, to: {arm: abbie-d-norm, passes: 32, untrained: true}}

  beats-standard-350M: {<<: [*large, *beats-standard]}
  beats-standard-at-equal-compute-350M: {<<: [*large, *equal-compute]}
  beats-recurrent-depth-350M: {<<: [*large, *recurrent]}
  beats-standard-on-hellaswag-350M: {<<: [*large, *s1]}
  beats-standard-on-lambada-350M: {<<: [*large, *s2]}
  beats-standard-on-arc-350M: {<<: [*large, *s3]}
  beats-standard-on-commonsense-qa-350M: {<<: [*large, *s4]}
  d-four-passes-350M: {<<: [*large, *d0]}
  d-eight-passes-on-hellaswag-350M: {<<: [*large, *d1]}
  d-eight-passes-on-lambada-350M: {<<: [*large, *d2]}
  d-eight-passes-on-arc-350M: {<<: [*large, *d3]}
  d-eight-passes-on-commonsense-qa-350M: {<<: [*large, *d4]}
  norm-four-passes-350M: {<<: [*large, *n0]}
  norm-eight-passes-on-hellaswag-350M: {<<: [*large, *n1]}
  norm-eight-passes-on-lambada-350M: {<<: [*large, *n2]}
  norm-eight-passes-on-arc-350M: {<<: [*large, *n3]}
  norm-eight-passes-on-commonsense-qa-350M: {<<: [*large, *n4]}
