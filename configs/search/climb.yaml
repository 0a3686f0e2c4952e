# @package _global_
# The defaults, the paper's values, then the best trial so far with one rate raised and lowered.
defaults: [sobol, _self_]
search: {method: climb, cooldown: 0.0625}
