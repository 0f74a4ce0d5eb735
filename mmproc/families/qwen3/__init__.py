"""Qwen3-VL, Qwen3.5 and Qwen3.6, dense and MoE."""
