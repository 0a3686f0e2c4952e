defaults: [osml, _self_]
about: osml with a pathway for each true domain, which it is told
routing: oracle
space: {beta1: null, beta2: null}
