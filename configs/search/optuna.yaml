# @package _global_
# Optuna's TPE, fed the first rung's scores in a fixed order, so that it too is repeatable.
defaults: [sobol, _self_]
search: {method: optuna, trials: 24}
