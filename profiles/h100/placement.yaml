# Every round goes to this kind of node.
cluster: true
node: h100
