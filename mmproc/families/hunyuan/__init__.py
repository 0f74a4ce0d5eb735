"""HunyuanOCR."""
