defaults: [osml, _self_]
about: osml with random pathways through a graph as large as its own
sized_by: osml
routing: random
space: {beta1: null, beta2: null}
