defaults: [osml, _self_]
about: osml with growth off, so one block in each layer
routing: fixed
space: {beta1: null, beta2: null}
