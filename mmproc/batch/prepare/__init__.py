"""Turns rows into model inputs, in worker processes."""
