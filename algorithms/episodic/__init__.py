"""Few-shot learners, trained on episodes and scored on classes that they never saw."""
