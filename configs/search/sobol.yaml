# @package _global_
# The defaults, the paper's values, then a seeded quasi-random sequence. Poor trials stop at the
# rungs, which are shares of a run. A grid takes so many points between the bounds of each rate.
search: {method: sobol, trials: 8, rungs: [0.25, 0.5], keep: 0.5, cooldown: 0.0, points: 3}
