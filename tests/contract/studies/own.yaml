# One run with a file of the user's in each place that takes one, on a task of the user's that it learns at once.
name: own
model: {layers: 1, width: 16, heads: 2, positions: learned}
train: {steps: 60, batch_size: 16, learning_rate: 1e-2, warmup_steps: 5}
record: {curve_points: 2, curve_examples: 16}
arms:
  mine:
    front_end: {kind: module, file: own_front_end.py}
    mixer: {kind: module, file: own_mixer.py}
    feed_forward: {kind: module, file: own_feed_forward.py, files: [own_helper.py], settings: {hidden: 24}}
    depth: {kind: module, file: own_depth.py}
tests:
  last: {kind: module, file: own_task.py, settings: {held_out_examples: 30}, draw: once}
rounds:
  first: {runs: [{arms: [mine], tests: [last], seeds: [0]}]}
