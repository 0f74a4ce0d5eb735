"""Writes a conversation as OpenAI's messages, with its pictures in data URLs that lose nothing."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import av
from PIL import Image

from mmproc.batch.answer.remote.timing import rate_to_send
from mmproc.encodings import Encoding
from mmproc.errors import located
from mmproc.kernel.layout import Pixels
from mmproc.processing.messages import Message
from mmproc.processing.parts import MediaPart
from mmproc.processing.pictures import PicturedChat, Pictures


def openai_messages(chat: PicturedChat, encoding: Encoding | None) -> list[dict[str, Any]]:
    """The `messages` of a request. They name no file or URL of the user's."""
    media = {}
    for part, pictures in chat.pictures.items():
        with located(part.where):
            media[part] = _media(pictures, encoding)
    return [_message(message, media) for message in chat.messages]


def _message(message: Message, media: Mapping[MediaPart, dict[str, Any]]) -> dict[str, Any]:
    fields = dict(message.fields)
    fields.pop("thinking", None)  # the parser's copy of `reasoning_content`
    if "tool_calls" in fields:
        fields["tool_calls"] = [_tool_call(call) for call in fields["tool_calls"]]
    if isinstance(message.content, str):
        return {"role": message.role, "content": message.content, **fields}
    parts = [_text(part) if isinstance(part, str) else media[part] for part in message.content]
    return {"role": message.role, "content": parts, **fields}


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """mmproc also reads a call with no `function` around it, and arguments that are not JSON text."""
    function = call.get("function", call)
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    written = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": written}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _media(pictures: Pictures, encoding: Encoding | None) -> dict[str, Any]:
    if pictures.frames is None:
        return {"type": "image_url", "image_url": {"url": _data_url("image/png", _png(pictures.pixels[0]))}}
    video = _mp4(pictures.pixels, rate_to_send(pictures.plan, encoding))
    return {"type": "video_url", "video_url": {"url": _data_url("video/mp4", video)}}


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _png(image: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _mp4(frames: Pixels, fps: float) -> bytes:
    """H.264 in RGB with no quantisation, which decodes to exactly these frames."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(60_000)
        stream = container.add_stream("libx264rgb", rate, {"qp": "0", "preset": "ultrafast"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
