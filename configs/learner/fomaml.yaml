extends: maml
about: first-order maml
second_order: false
