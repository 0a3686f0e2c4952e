# @package _global_
defaults: [mini_imagenet, _self_]
about: birds, 5-way with 1 and 5 shots
data: {source: cub, queries: 15, test_ways: [5], test_shots: [1, 5]}
