"""Freeze, load and question a user's code."""
