defaults: [osml_plus, _self_]
about: osml_plus with growth off, so one block in each layer
most_blocks: 1
