# The defaults, then every combination.
defaults: [sobol, _self_]
method: grid
trials: null
