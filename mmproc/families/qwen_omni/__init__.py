"""Qwen2.5-Omni and Qwen3-Omni. Only the *thinker* runs, which is the model without its voice."""
