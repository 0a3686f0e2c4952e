defaults: [osml, _self_]
about: osml with a pathway for each true domain, which it is told
routing: oracle
novel: copy  # a new domain starts from what the others have learned
space: {beta1: null, beta2: null}
