"""The interface of FastDeploy's processor, which takes and returns dicts."""

from mmproc.fastdeploy.arrays import grid_tokens
from mmproc.fastdeploy.constructor import CONSTRUCTOR_OPTIONS, check_model_type, chosen_cache
from mmproc.fastdeploy.requests import RequestProcessor

__all__ = ["CONSTRUCTOR_OPTIONS", "RequestProcessor", "check_model_type", "chosen_cache", "grid_tokens"]
