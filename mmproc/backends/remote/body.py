"""Writes the body of a row's request.

Each generation option is sent under the server's name, or refused. Pictures go in data URLs that lose
nothing. A video's file has only a rate: to a server, frame i is at i / rate seconds.
"""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

from mmproc.backends.base import Packed, Prepared
from mmproc.backends.remote.replies import check_schemas
from mmproc.encodings import Encoding
from mmproc.errors import OptionError, RequestError, located
from mmproc.frames import Frames
from mmproc.image_processors import ItemPlan
from mmproc.kernel.layout import Pixels
from mmproc.processing.messages import Message
from mmproc.processing.parts import MediaPart
from mmproc.processing.pictures import PicturedChat, Pictures
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit, context_limit
from mmproc.protocols.openai.requests import THOUGHT_TOKENS, ChatRequest

_TOLERANCE_SECONDS = 0.25  # evenly sampled times are rounded to the source's frames
_LATER = 61.0  # seconds: enough to change a time however it is written

_SAME_NAME = (
    # OpenAI's own
    "presence_penalty", "frequency_penalty", "logit_bias", "stop", "response_format", "tools", "tool_choice",
    "parallel_tool_calls",
    # Additions that vLLM and `mmproc serve` share
    "repetition_penalty", "bad_words", "stop_token_ids", "ignore_eos", "skip_special_tokens",
)  # fmt: skip
# The options that no request has a field for, each with the value at which it asks for nothing.
_WITHOUT_A_FIELD: Mapping[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "bos_token_id": None,
    "eos_token_id": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "reasoning_closing": None,
}
_TEMPLATE_DEFAULTS: Mapping[str, Any] = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template_kwargs": {},
}


class BodyPacker:
    """Makes each row's JSON body, in the job's workers.

    A field that OpenAI's API lacks is sent only if the job or the row asks for it, since a strict server
    refuses it. A server that knows such fields has the checkpoint's defaults for them already.
    """

    def __init__(
        self,
        processor: MultiModalProcessor,
        model_name: str,
        config: GenerationConfig,
        processor_options: Mapping[str, Any],
    ) -> None:
        _refuse_template(processor_options)
        _refuse_unsendable(config)  # or every row would fail
        check_schemas(config)
        self._processor = processor
        self._model_name = model_name
        self._defaults = checkpoint_defaults(processor.checkpoint, processor.tokenizer)
        max_model_len = processor_options.get("max_model_len")
        self._context = context_limit(max_model_len, processor.context_length)
        self._job_limits_context = max_model_len is not None

    def __call__(
        self, request: ChatRequest, config: GenerationConfig, call_options: Mapping[str, Any]
    ) -> Prepared:
        _refuse_template(call_options)
        _refuse_template(call_options.get("chat_template_kwargs", {}))
        _refuse_unsendable(config, request.reasoning_effort)
        check_schemas(config)
        resolved = resolve(config, self._defaults)
        chat = self._processor.with_pictures(request.messages, **call_options)
        encoding = self._processor.encoding if self._processor.is_native else None
        has_video = any(pictures.frames for pictures in chat.pictures.values())

        fields = {
            "model": self._model_name,
            "messages": _openai_messages(chat, encoding),
            # The frames are chosen already, and a server would choose among them again.
            "mm_processor_kwargs": {"do_sample_frames": False} if has_video and encoding else None,
            "reasoning_effort": request.reasoning_effort,
            **{name: getattr(config, name) for name in _SAME_NAME},
            **self._lengths(resolved, chat.num_tokens),
            **self._sampling(config, resolved),
            **_logprobs(config),
            **_template_fields(call_options),
        }
        body = {name: value for name, value in fields.items() if value is not None}
        packed = Packed(json.dumps(body).encode(), chat.changes, _noticeable_tokens(chat))
        return Prepared(chat.num_tokens, config, packed=packed)

    def _lengths(self, config: GenerationConfig, prompt_length: int) -> dict[str, Any]:
        """With no limit asked for, none is sent: the server's context may be shorter than the model's."""
        has_limit = config.max_new_tokens or config.max_length or self._job_limits_context
        most = answer_limit(prompt_length, self._context, config) if has_limit else None
        least = max(config.min_new_tokens or 0, (config.min_length or 0) - prompt_length)
        return {"max_tokens": most, "min_tokens": min(least, most or least) or None}

    def _sampling(self, own: GenerationConfig, resolved: GenerationConfig) -> dict[str, Any]:
        """The temperature is always sent, since servers sample by default and the engine does not."""
        if resolved.decode_strategy != "sampling":
            return {"temperature": 0, "n": resolved.num_return_sequences}
        top_k = own.top_k
        if top_k is None and self._defaults.top_k == 1:  # the server's default would rule out sampling
            top_k = -1
        return {
            "temperature": resolved.temperature or 1,
            "top_p": resolved.top_p or 1,
            "top_k": top_k,
            "min_p": own.min_p,
            "seed": resolved.seed,
            "n": resolved.num_return_sequences,
        }


def _noticeable_tokens(chat: PicturedChat) -> int | None:
    """The least loss of tokens that is more than rounding: half of an image, or one frame of a video."""
    shares = [each.num_tokens // max(len(each.pixels), 2) for each in chat.pictures.values()]
    return max(min(shares), 1) if shares else None


def _logprobs(config: GenerationConfig) -> dict[str, Any]:
    return {} if config.logprobs is None else {"logprobs": True, "top_logprobs": config.logprobs}


def _template_fields(call_options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: call_options[name]
        for name, default in _TEMPLATE_DEFAULTS.items()
        if call_options.get(name, default) != default
    }


def _refuse_template(options: Any) -> None:
    if isinstance(options, Mapping) and options.get("chat_template") is not None:
        raise OptionError("the server applies its own chat template, so give chat_template to the server")


def _refuse_unsendable(config: GenerationConfig, reasoning_effort: str | None = None) -> None:
    for name, neutral in _WITHOUT_A_FIELD.items():
        if getattr(config, name) not in (None, neutral):
            raise OptionError(f"{name} cannot be sent to a server: OpenAI's API has no such field")
    if any(isinstance(stop, tuple) for stop in config.stop_token_ids or ()):
        raise OptionError("a server stops only at single stop_token_ids; give the text of a run as stop")
    if config.reasoning_max_tokens not in (None, THOUGHT_TOKENS.get(reasoning_effort or "")):
        raise OptionError("reasoning_max_tokens cannot be sent to a server; give the rows a reasoning_effort")


def _openai_messages(chat: PicturedChat, encoding: Encoding | None) -> list[dict[str, Any]]:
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
    video = _mp4(pictures.pixels, _rate_to_send(pictures.plan, encoding))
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


def _rate_to_send(plan: ItemPlan, encoding: Encoding | None) -> float:
    """Frames a second. Refuses a video whose times no rate gives. `encoding` is None without a family."""
    frames = plan.frames
    assert frames is not None
    times = np.array(frames.times)
    knows_start = True  # whether the model is told the times themselves, and not just their distances
    if encoding is not None and not plan.stamped:
        even_times = tuple((np.arange(len(frames)) / frames.fps).tolist())
        if _tells_the_same(encoding, plan, replace(frames, times=even_times, constant_rate=True)):
            return frames.fps
        knows_start = not _tells_the_same(encoding, plan, replace(frames, times=tuple(times + _LATER)))

    times = times[: int(times.argmax()) + 1]  # the last frame may be repeated, to fill a group
    if not knows_start:
        times -= times[0]
    if times[0] > _TOLERANCE_SECONDS:
        raise RequestError(
            f"the first chosen frame is at {times[0]:g} s, but a server would tell the model 0 s; in place "
            "of start_time, cut the clip into a file of its own, or else run the job without --base-url"
        )
    rate = float((len(times) - 1) / times[-1]) if len(times) > 1 else frames.fps
    if np.abs(times - np.arange(len(times)) / rate).max() > _TOLERANCE_SECONDS:
        raise RequestError(
            "this video's chosen frames are unevenly spaced, and a server would tell the model other times; "
            "choose an fps that divides the video's own, or run the job without --base-url"
        )
    return rate


def _tells_the_same(encoding: Encoding, plan: ItemPlan, frames: Frames) -> bool:
    """Whether the video's text and positions would be the same with these frames' times."""
    other = replace(plan, frames=frames)
    expansion = encoding.expansion(plan, 0)
    run = expansion.run_lengths[0]
    has_same_positions = np.array_equal(encoding.positions(plan, run), encoding.positions(other, run))
    return has_same_positions and expansion == encoding.expansion(other, 0)
