# @package _global_
defaults: [mini_imagenet, _self_]
about: ImageNet's photographs, with test classes from other categories; 5-way with 1 and 5 shots
data: {source: tiered_imagenet, queries: 15, test_ways: [5], test_shots: [1, 5]}
