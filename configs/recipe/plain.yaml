# @package _global_
# The papers' own network and training, as each experiment gives them.
defaults: [_resnet12, _self_]
