# @package _global_
when:
  body=resnet12: {network: {width: 64, depth: 4}}  # the standard 64-160-320-640
