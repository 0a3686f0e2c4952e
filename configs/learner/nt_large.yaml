defaults: [nt, _self_]
about: nt with as many blocks as the final graph of osml
sized_by: osml
