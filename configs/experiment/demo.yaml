# @package _global_
about: both papers in a minute or two, with no download
parts: [rainbow_digits, regression_short]
