"""Makes the prompts that are read and not answered: for labels, vectors and reranking. It needs no torch."""
