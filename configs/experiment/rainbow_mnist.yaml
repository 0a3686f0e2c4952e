# @package _global_
defaults: [_online, _self_]
about: 56 ten-way tasks of coloured, scaled and rotated MNIST digits
data: {source: rainbow_mnist}
