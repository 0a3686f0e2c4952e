# @package _global_
defaults: [_online, _self_]
about: 60 five-way tasks of flowers, fungi and aircraft, after miniImageNet pre-training
data: {source: meta_dataset, size: 32}
training: {finetune_steps: 100}
pretraining: mini_imagenet
