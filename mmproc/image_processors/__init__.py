"""Per-family geometry: sizes, frame choice and patch layout."""

from mmproc.image_processors.base import ImageProcessor, ImageProcessorRegistry
from mmproc.image_processors.patches import PatchImageProcessor

__all__ = ["ImageProcessor", "ImageProcessorRegistry", "PatchImageProcessor"]
