extends: osml_plus
about: osml_plus with growth off, so one block in each layer
most_blocks: 1
