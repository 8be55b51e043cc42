"""Checks of whether an experiment's data can be trusted. The learner and the analysis both call them."""
