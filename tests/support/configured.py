"""Learners built by hand, with their files' defaults for the options that a test leaves out."""

from dataclasses import fields

from metatrail.orchestrator.config.learners import defaults, options_of


def configured(learner, *given, **named):
    in_order = dict(zip((field.name for field in fields(learner)), given, strict=False))
    options = options_of(defaults(learner.__module__.rpartition(".")[2]))
    return learner(**options | in_order | named)
