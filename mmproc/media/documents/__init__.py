"""PDF: drawing its pages with PDFium, and checking with pypdf that each is whole."""
