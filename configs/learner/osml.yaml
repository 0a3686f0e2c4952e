_target_: metatrail.algorithms.online.osml.OSML
about: a graph of blocks, with a pathway searched for each task
kind: online
replays: true
beta1: 0.001
beta2: 0.01
beta3: 0.003
beta4: 0.003
beta5: 0.006
search_steps: 10
meta_steps: 16
meta_batch: 1
inner_steps: 1
routing: search
novel: copy
margin: 0.1  # half the lead that o can reach, which is about 2 * search_steps * beta2
search_moves_graph: false
paper: {beta1: 0.001, beta2: 0.01, beta3: 0.001, beta4: 0.01, beta5: 0.001}
space:
  beta1: {low: 1.0e-4, high: 1.0e-2}
  beta2: {low: 1.0e-3, high: 0.1}
  beta3: {low: 3.0e-4, high: 3.0e-2}
  beta4: {low: 3.0e-4, high: 0.1}
  beta5: {low: 5.0e-4, high: 3.0e-2}
