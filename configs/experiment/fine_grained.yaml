# @package _global_
defaults: [meta_dataset, _self_]
about: meta_dataset with stand-in data (flowers, cars, butterflies)
data: {source: fine_grained}
