"""Decisions: what some runs' results settle about whether other runs are trained. One module for each kind."""
