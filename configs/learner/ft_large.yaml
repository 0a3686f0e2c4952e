defaults: [ft, _self_]
about: ft with as many blocks as the final graph of osml
sized_by: osml
