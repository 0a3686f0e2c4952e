# @package _global_
# The defaults, then every combination.
defaults: [sobol, _self_]
search: {method: grid, trials: null}
