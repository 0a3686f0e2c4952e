# @package _global_
defaults: [_online, _self_]
about: 60 five-way miniImageNet tasks under blur, night and pencil filters
data: {source: filtered_mini_imagenet, size: 32}
training: {finetune_steps: 100}
