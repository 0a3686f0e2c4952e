# @package _global_
defaults: [mini_imagenet, _self_]
about: sun with stand-in data (MiniPlaces)
data: {source: places}
