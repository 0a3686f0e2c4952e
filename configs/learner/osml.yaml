_target_: metatrail.algorithms.online.osml.OSML
about: a graph of blocks, with a pathway searched for each task
kind: online
replays: true
beta1: 0.003
beta2: 0.03
beta3: 0.003
beta4: 0.003
beta5: 0.006
search_steps: 20
meta_steps: 20  # with meta_batch, each block gets as many episodes as the weights of ftml
meta_batch: 4
inner_steps: 1
routing: search
novel: random
margin: 0.0
search_moves_graph: false
buffer: 100000  # all tasks
paper: {beta1: 0.001, beta2: 0.01, beta3: 0.001, beta4: 0.01, beta5: 0.001}
space:  # a short search gets to the first ones only
  beta3: {low: 3.0e-4, high: 3.0e-2}
  beta4: {low: 3.0e-4, high: 0.1}
  beta5: {low: 5.0e-4, high: 3.0e-2}
  beta1: {low: 1.0e-4, high: 1.0e-2}
  beta2: {low: 1.0e-3, high: 0.1}
