"""MiniCPM-V 4.6 and 4.7, and MiniCPM-OCR."""
