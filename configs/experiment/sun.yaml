# @package _global_
defaults: [mini_imagenet, _self_]
about: scenes, trained 5-way and tested up to 10-way
data: {source: sun, queries: null}
