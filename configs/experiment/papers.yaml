# @package _global_
about: the main experiment of each paper
parts: [rainbow_mnist, omniglot]
