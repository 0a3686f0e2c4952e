# @package _global_
defaults: [_online, _self_]
about: 60 five-way tasks of characters, flowers and cars, to test a block graph
data: {source: mixed}
training: {finetune_steps: 100}
learners: [osml_plus, osml_plus_fixed]
