defaults: [ftml, _self_]
about: ftml with as many blocks as the final graph of osml
sized_by: osml
