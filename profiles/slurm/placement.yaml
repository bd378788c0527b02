# Each round goes to the kind of node that it names.
cluster: true
