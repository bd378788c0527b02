"""Packs, the worker pool, and all talk with Slurm."""
