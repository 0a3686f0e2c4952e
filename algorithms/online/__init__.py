"""Learners that meet tasks one after another and are scored on each."""
