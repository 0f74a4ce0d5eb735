"""Sound from a file, a video's track or an array, as mono float32 at any rate.

`reader.py` is the way in. `track.py` maps a file once, and `decoding.py` then reads any stretch of it.
"""
