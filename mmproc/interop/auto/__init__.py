"""`AutoProcessor`: transformers' own processors, with mmproc's decoders and kernel under them.

transformers keeps the text, the options and every rule of geometry. Only the work on pixels, and on
long runs of placeholder tokens, is replaced.
"""
