"""From a request's body to model inputs, within what the operator allows. It all runs in worker threads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.backends.base import Prepared
from mmproc.errors import LimitError, RequestError
from mmproc.inputs import ModelInputs
from mmproc.processing.kinds import MEDIA_KINDS
from mmproc.processing.messages import media_parts, parse_messages
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.room import prompt_limit
from mmproc.protocols.openai.requests import ChatRequest, parse_chat_request
from mmproc.server.errors import HttpError
from mmproc.server.options import ServerOptions

_PLAIN_KEYS = {"type", "text", "uuid", "url", "detail", "cache_control"} | {
    key for name in MEDIA_KINDS for key in (name, f"{name}_url")
}


class PreparedChat(NamedTuple):
    """A request that is ready for the back end, and how its answer is to be sent."""

    prepared: Prepared
    stream: bool
    include_usage: bool


class Intake:
    """Reads requests for one model. Threads may share it."""

    def __init__(self, processor: MultiModalProcessor, max_model_len: int, options: ServerOptions) -> None:
        self._processor = processor
        self._max_model_len = max_model_len
        self._options = options

    def prepare(self, body: bytes | bytearray) -> PreparedChat:
        fields = _json(body)
        request = self._request(fields)
        stream = checks.flag("stream", _or_false(fields.get("stream")))
        stream_options = checks.mapping("stream_options", fields.get("stream_options"))
        include_usage = checks.flag("include_usage", _or_false(stream_options.get("include_usage")))

        options = self._call_options(request)
        limit = prompt_limit(self._max_model_len, options["overflow"], request.config)
        inputs = self._processor(request.messages, max_model_len=limit, return_text_layers=True, **options)
        if _has_media_options(request):
            self._check_item_sizes(inputs)
        prepared = Prepared(len(inputs), request.config, inputs, as_function_call=request.as_function_call)
        return PreparedChat(prepared, stream, include_usage)

    def count_tokens(self, body: bytes | bytearray) -> int:
        """A prompt that is too long is counted as it is, unless an overflow policy would fit it."""
        request = self._request(_json(body))
        options = self._call_options(request)
        if options["overflow"] != "error":
            options["max_model_len"] = prompt_limit(self._max_model_len, options["overflow"], request.config)
        return self._processor.count_tokens(request.messages, **options)

    def check_model(self, name: Any) -> None:
        if name != self._options.model_name:
            message = f"there is no model {name!r:.200}; this server has {self._options.model_name!r}"
            raise HttpError(404, "model_not_found", message, param="model")

    def _request(self, fields: Any) -> ChatRequest:
        request = parse_chat_request(fields, callers_fields=["stream"])
        if fields.get("model"):
            self.check_model(fields["model"])
        if request.messages is None:
            raise RequestError("a request needs 'messages'")
        if not self._options.shared_uuids:
            self._refuse_uuids(request)
        if not self._processor.is_native and _has_media_options(request):
            raise RequestError(  # nothing could bound their cost before transformers had paid it
                "transformers preprocesses this model, so a request cannot bring media options; "
                "start the server with --mm-processor-kwargs"
            )
        return request

    def _refuse_uuids(self, request: ChatRequest) -> None:
        for part in media_parts(parse_messages(request.messages, self._processor.limits)):
            if part.uuid is not None:
                raise RequestError(
                    f"{part.where}: this server takes no uuid, since any client could then use or replace "
                    "another's media; leave it out, or start the server with --shared-uuids"
                )

    def _call_options(self, request: ChatRequest) -> dict[str, Any]:
        """The keywords for the processor's call: the request's own, over the server's."""
        own = request.processor_options
        variables = checks.mapping("chat_template_kwargs", own.get("chat_template_kwargs"))
        if "chat_template" in own or "chat_template" in variables:  # it is a program, and may never end
            raise RequestError(
                "a request cannot bring a chat_template; start the server with --chat-template"
            )
        variables = {**self._options.chat_template_kwargs, **variables}
        return {"overflow": self._options.overflow, **own, "chat_template_kwargs": variables}

    def _check_item_sizes(self, inputs: ModelInputs) -> None:
        """A request's media options may make an item smaller than the server's own would, and not larger."""
        most = self._processor.get_mm_max_tokens_per_item(self._max_model_len)
        for item in inputs.items:
            if item.num_tokens > most[item.modality]:
                raise LimitError(
                    f"the request's options give one {item.modality} {item.num_tokens:,} tokens, and this "
                    f"server allows {most[item.modality]:,} (--mm-processor-kwargs)"
                )


def _json(body: bytes | bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, "invalid_json", f"the body is not valid JSON: {error}") from None


def _or_false(value: Any) -> Any:
    return False if value is None else value


def _has_media_options(request: ChatRequest) -> bool:
    """The messages need not be checked yet. Without options, an odd shape may pass the usual size."""
    messages = request.messages if isinstance(request.messages, list) else []
    contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    parts = [part for part in parts if isinstance(part, Mapping)]
    parts += [value for part in parts for value in part.values() if isinstance(value, Mapping)]
    has_own = any(part.keys() - _PLAIN_KEYS for part in parts)
    return has_own or bool(request.processor_options.get("mm_processor_kwargs"))
