"""LFM2-VL and LFM3-VL."""
