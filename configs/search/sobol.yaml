# The defaults, the paper's values, then a seeded quasi-random sequence.
method: sobol
trials: 8
rungs: [0.25, 0.5]  # shares of a run at which poor trials stop
keep: 0.5
points: 3  # for each rate that a grid takes between bounds
