"""Reads a video's frame times, and decodes chosen frames.

`reader.open_video` chooses a reader. For a file, `track` first maps the stream without decoding it, and
`seeking` then decodes the wanted frames by that map. Two words recur:

- A packet's *position* counts packets in the order of the file.
- A frame's *index* counts frames in the order of the screen. With B-frames, the two orders differ.
"""
