"""Answers prepared rows."""
