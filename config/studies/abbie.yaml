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
      - arms: &arms [standard, standard-matched, abbie-c, abbie-d, recurrent-fixed, recurrent-sampled]
        tests: [200M]
        seeds: [0, 1, 2, 3, 4]
  large:
    node: h100
    after: [small]
    runs:
      - {arms: *arms, tests: [350M], seeds: [0, 1, 2, 3, 4]}

x-both: &both {round: [small, large], tests: [200M, 350M], rule: permutation}
x-more: &more {<<: *both, arm: {arm: abbie-d, passes: 8}, against: {arm: abbie-d, passes: 2}}

hypotheses:
  d-beats-standard: {<<: *both, score: perplexity, arm: abbie-d, against: standard}
  d-beats-standard-at-equal-compute: {<<: *both, score: perplexity, arm: abbie-d, against: standard-matched}
  d-beats-sampled-recurrent-depth: {<<: *both, score: perplexity, arm: abbie-d, against: recurrent-sampled}
  eight-passes-beat-two: {<<: *more, score: perplexity}
  eight-passes-beat-two-on-hellaswag: {<<: *more, score: hellaswag.acc_norm}
  eight-passes-beat-two-on-lambada: {<<: *more, score: lambada_openai.acc}
  eight-passes-beat-two-on-arc: {<<: *more, score: arc_easy.acc}
  eight-passes-beat-two-on-commonsense-qa: {<<: *more, score: commonsense_qa.acc}
  the-step-shrinks: &shrinks
    <<: *more
    score: direction_step
    note: Read literally, AbbIE-D's direction converges for any weights. Compare the untrained control.
  the-step-keeps-shrinking: {<<: *shrinks, arm: {arm: abbie-d, passes: 32}, against: {arm: abbie-d, passes: 8}}
