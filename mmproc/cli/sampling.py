"""The flags that say how an answer is generated."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmproc.cli.commands import flag_group
from mmproc.cli.flags import json_object
from mmproc.errors import OptionError
from mmproc.protocols.config.generation_config import GenerationConfig


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Generation")


@dataclass(frozen=True)
class _GenerationFlags:
    """All but the last three are generation options under their own names."""

    max_new_tokens: Annotated[
        int | None, _option("Most tokens in an answer.", "--max-new-tokens", "--max-tokens")
    ] = None
    temperature: Annotated[
        float | None, _option("Sample at this temperature; 0 is greedy. Default: as the checkpoint says.")
    ] = None
    top_k: Annotated[int | None, _option("Sample from the k likeliest tokens.")] = None
    top_p: Annotated[
        float | None, _option("Sample from the likeliest tokens that make up this probability.")
    ] = None
    min_p: Annotated[
        float | None, _option("Sample from tokens at least this likely, relative to the likeliest.")
    ] = None
    seed: Annotated[int | None, _option("Make sampling repeatable.")] = None
    repetition_penalty: Annotated[
        float | None, _option("Above 1, discourage tokens of the prompt and the answer so far.")
    ] = None
    num_beams: Annotated[int | None, _option("Search with this many beams.")] = None
    stop: Annotated[list[str] | None, _option("End the answer before this text. Repeat for more.")] = None
    stop_loops: Annotated[
        bool | None,
        _option(
            "End an answer that repeats itself, as an error. Default: in jobs.", "--stop-loops/--allow-loops"
        ),
    ] = None
    reasoning_max_tokens: Annotated[
        int | None, _option("Close a thinking model's thought after this many tokens.")
    ] = None
    json_object: Annotated[bool | None, _option("Answer with a JSON object.", "--json-object")] = None
    json_schema: Annotated[
        str | None, _option("Answer with JSON that matches this schema.", metavar="FILE|JSON")
    ] = None
    generation_config: Annotated[
        str | None, _option('Any other options, such as {"min_new_tokens": 8}.', metavar="JSON")
    ] = None

    def to_config(self) -> GenerationConfig:
        """The options of --generation-config, with those of the other flags over them."""
        named = asdict(self)
        del named["json_object"], named["json_schema"], named["generation_config"]
        named["response_format"] = self._response_format()

        options = {}
        if self.generation_config is not None:
            options = json_object("--generation-config", self.generation_config)
        options |= {name: value for name, value in named.items() if value not in (None, [])}
        return GenerationConfig.from_openai(options)

    def _response_format(self) -> dict[str, Any] | None:
        if self.json_object and self.json_schema is not None:
            raise OptionError("give --json-object or --json-schema, not both")
        if self.json_object:
            return {"type": "json_object"}
        if self.json_schema is not None:
            return {"type": "json_schema", "json_schema": {"schema": _schema(self.json_schema)}}
        return None


sampling_flags = flag_group("config", _GenerationFlags, convert=_GenerationFlags.to_config)
"""Replaces a command's `config` parameter by flags, and calls it with their `GenerationConfig`."""


def _schema(value: str) -> Any:
    """The schema that --json-schema gives, as JSON or as the path of a file."""
    if value.lstrip().startswith("{"):
        return json_object("--json-schema", value)
    try:
        return json.loads(Path(value).expanduser().read_bytes())  # from bytes, it detects a BOM and UTF-16
    except OSError as error:
        raise OptionError(f"--json-schema: cannot read {value}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"--json-schema: {value} is not valid JSON ({error})") from None
