defaults: [maml, _self_]
about: first-order maml
second_order: false
