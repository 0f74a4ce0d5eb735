"""GraniteDocling, the successor of granite-docling-258M."""
