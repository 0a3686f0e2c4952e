# @package _global_
defaults: [_online, _self_]
about: your own images as a stream of tasks (images=PATH)
data: {source: folder, size: 32}
training: {finetune_steps: 100}
