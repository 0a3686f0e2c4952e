# @package _global_
defaults: [_few_shot, _self_]
about: your own images as few-shot episodes (images=PATH)
data: {source: folder, size: 32}
network: {depth: 4}
learners: [protonet, maml, finetune]  # hml would cost twice as much as these together
