# @package _global_
# Minutes on one core. The lengths are each experiment's own.
note: "Budget quick: shorter runs than the papers'."
