"""Continuous batching over transformers' model classes. `config` and `results` need no torch."""
