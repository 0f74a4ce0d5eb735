"""Per-family tokens, token types and positions."""

from mmproc.encodings.base import Encoding, EncodingRegistry
from mmproc.encodings.grid import GridEncoding

__all__ = ["Encoding", "EncodingRegistry", "GridEncoding"]
