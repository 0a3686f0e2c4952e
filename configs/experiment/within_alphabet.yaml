# @package _global_
defaults: [omniglot, _self_]
about: Omniglot's original test, 20 ways from one alphabet
data: {within_alphabet: true, ways: 20, test_ways: [20]}
training: {meta_batch: 3}
learners: [hml_plus, protonet]
