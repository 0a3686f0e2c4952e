defaults: [joint, _self_]
about: joint with osml_plus's preference for tasks that look like the new one
focus: 5.0
