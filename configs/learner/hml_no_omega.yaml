extends: hml
about: hml without the transformation omega
omega: never
space: {gamma: null}
