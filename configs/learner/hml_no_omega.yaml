defaults: [hml, _self_]
about: hml without the transformation omega
omega: never
space: {gamma: null}
