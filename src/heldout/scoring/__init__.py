"""Predictions, likelihoods, measures and checks of a model."""
