# Every round goes to this kind of node.
cluster: true
node: a100
