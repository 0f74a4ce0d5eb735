"""GLM-4.1V, 4.5V, 4.6V, GLM-OCR and GLM-5."""
