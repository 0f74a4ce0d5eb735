"""What every kind of table looks like to a job, and which columns hold its media, ids and question."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.batch.rows.kinds import media_kind
from mmproc.batch.rows.row import ID_FIELDS
from mmproc.batch.rows.row_options import RowOptions
from mmproc.errors import OptionError
from mmproc.processing.examples import (
    ALLOW_TEXT_ONLY,
    CALL_FIELDS,
    CONVERSATION_FIELDS,
    MEDIA_FIELDS,
    is_empty,
    listed_sources,
    spells_messages,
)
from mmproc.processing.spellings import holds_objects
from mmproc.protocols.openai.responses import Failure

SAMPLE_ROWS = 20

_MEDIA_NAME = re.compile(r"(image|img|photo|picture|video)s?(_?(path|url|uri|file|bytes|data))?(_?\d+)?")
_VAGUE_MEDIA_NAME = re.compile(r"(file_?)?(path|url|uri)|file(_?name)?|media|scan|document|pdf")
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]*://\S+\s*", re.IGNORECASE)
_BESIDE_A_QUESTION = ("system", "completion", "add_generation_prompt", *CALL_FIELDS)
_TIMES = ("start_time", "end_time")


class TableRow(NamedTuple):
    """A row's cells by column. A missing cell is an empty one."""

    line: int
    cells: Any
    """A mapping, except where a JSON row is not an object."""
    failure: Failure | None = None
    default_id: str | None = None
    """Its id when there is no id column, if that is not its number."""
    shown: Mapping[str, str] | None = None
    """The text of the cells that are shown otherwise than they are stored: 25% for 0.25."""
    media: Mapping[str, Any] | None = None
    """What cells stand for in a column of media: a link's target, or a picture that lies on the cell."""
    stored: Mapping[str, Any] | None = None
    """Its cells as the file holds them, if those may differ: a label's number, or an `ArchivedFile`."""


@dataclass(frozen=True)
class Table:
    """A table that is read a few rows at a time."""

    names: Sequence[str]
    sample: Sequence[Mapping[str, Any]]
    """The first rows' cells, of the columns that might be found to hold media."""
    read: Callable[[Sequence[str]], Iterator[TableRow]]
    """Reads it from the start. It may leave out the columns that it is not asked for."""
    type_of: Callable[[str], Any] | None = field(default=None, repr=False)
    """Gives a column's Arrow type, or None where it has none."""
    holds_requests: bool = False
    """Whether its rows are JSON rows, whose request fields count beside the columns that options name."""
    decoded: Collection[str] = ()
    """The columns whose class labels or JSON are given as the values that they stand for."""
    item_at: Callable[[int], Any] | None = None
    """Gives the row at an index as the table's own library makes it."""


@dataclass(frozen=True)
class Columns:
    """The part that each column plays, under the table's own spelling of its name."""

    media: Mapping[str, str | None]
    """Each column's field of a row: `image`, `video`, `audio`, or None where each cell tells."""
    id: str | None
    request: Mapping[str, str]
    """By field: the column of a row's own question first, and then those that go with that."""
    times: Mapping[str, str]
    """By field: the columns that say which part of a video to read."""
    suspects: Sequence[str]
    """Columns that may hold media, but are not read. Messages with no media of their own need a decision."""
    likeliest_media: Mapping[str, str | None] | None
    """Beside a column of messages: the one column, if any, that looks most like media. As in `media`."""
    kept: Mapping[str, str]
    """By the names that the user gave, as is `template`."""
    template: Mapping[str, str]

    @property
    def used(self) -> list[str]:
        roles = (self.request, self.times, self.kept, self.template)
        names = [
            *self.media,
            *(self.likeliest_media or ()),
            self.id,
            *(name for role in roles for name in role.values()),
        ]
        return [name for name in dict.fromkeys(names) if name is not None]


def plain_name(name: Any) -> str:
    """What the ways to type a column's name have in common: "Image Path " gives "image_path"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def is_familiar(name: Any) -> bool:
    """Whether a column of this name is used without being asked for."""
    plain = plain_name(name)
    is_media = _MEDIA_NAME.fullmatch(plain) or _VAGUE_MEDIA_NAME.fullmatch(plain)
    return bool(is_media) or plain in (*ID_FIELDS, *CONVERSATION_FIELDS)


def choose_columns(table: Table, options: RowOptions) -> Columns:
    """Refuses a name that the table lacks, and a table in which the media or the question is not clear."""
    names = table.names
    id_column = (
        _first_of(names, ID_FIELDS) if options.id_column is None else _require(names, options.id_column)
    )
    named = (
        (options.image_column, "image"),
        (options.video_column, "video"),
        (options.audio_column, "audio"),
    )
    media: dict[str, str | None] = {_require(names, name): field for name, field in named if name is not None}
    kept = {name: _require(names, name) for name in options.keep}
    advice = ". In a template, a literal brace is written twice"
    template = {name: _require(names, name, advice) for name in options.template_columns}
    request = _request_columns(table, options)
    question = next(iter(request), None)
    likeliest = None

    taken = {id_column, *request.values()}
    suspects: list[str] = []
    if media or (table.holds_requests and any(name in names for name in (*MEDIA_FIELDS, "body"))):
        pass
    elif question in ("messages", "conversations") or _holds_messages(table, request.get("prompt")):
        media = _standard_media_columns(table)
        suspects = [] if media else suspect_columns(table, taken)
        likeliest = _by_name(_candidates(table, taken)[:1])
    else:
        media = _obvious_media_columns(table, taken)
        text = _find(names, "text") if options.prompt == "" and not (media or question) else None
        if text is not None and not suspect_columns(table, {*taken, text}):  # texts to embed
            request = {"prompt": text}
            return Columns({}, id_column, request, {}, [], None, kept, template)
        if (
            not media
            and not options.allow_text_only
            and not (question and _is_text_alone(table, taken, kept))
        ):
            raise OptionError(f"no column plainly holds media: {name_one(names)}; {ALLOW_TEXT_ONLY}")

    may_have_video = question is not None or table.holds_requests or set(media.values()) - {"image"}
    times = _columns_for(names, _TIMES) if may_have_video else {}
    return Columns(media, id_column, request, times, suspects, likeliest, kept, template)


def name_one(names: Sequence[str]) -> str:
    return f"name one of {_listed(names)} with --image-column or --video-column (--audio-column for sound)"


def _request_columns(table: Table, options: RowOptions) -> dict[str, str]:
    """A template is for every row. A job's prompt is only for those that have no question of their own."""
    if options.prompt_template is not None:
        return {}
    question = _first_of(table.names, CONVERSATION_FIELDS)
    if question is not None:
        columns = {plain_name(question): question} | _columns_for(table.names, _BESIDE_A_QUESTION)
        return {
            field: name for field, name in columns.items() if field != "completion" or "prompt" in columns
        }
    if options.prompt is None and not table.holds_requests:
        raise OptionError(
            f"give --prompt or --prompt-template: there is no 'prompt' column, only {_listed(table.names)}"
        )
    return {}


def _columns_for(names: Sequence[str], fields: Sequence[str]) -> dict[str, str]:
    return {field: column for field in fields if (column := _find(names, field))}


def _holds_messages(table: Table, column: str | None) -> bool:
    """Whether a `prompt` column is of messages. A table samples no nested column that cannot be media."""
    if column is None or not table.sample:
        return False
    cells = [row[column] for row in table.sample if column in row]
    is_nested = not cells and not table.holds_requests and table.type_of is not None
    return is_nested or any(holds_objects(cell) or spells_messages(cell) for cell in cells)


def _standard_media_columns(table: Table) -> dict[str, str | None]:
    """The columns that are named as a record's fields are, such as `images`."""
    columns = _columns_for(table.names, [field for field, kind in MEDIA_FIELDS.items() if kind != "document"])
    return {
        column: None if MEDIA_FIELDS[field] == "image" else MEDIA_FIELDS[field]
        for field, column in columns.items()
        if (_mostly_media if MEDIA_FIELDS[field] == "audio" else _could_be_media)(
            [row.get(column) for row in table.sample]
        )
    }


def _obvious_media_columns(table: Table, taken: set[str | None]) -> dict[str, str | None]:
    """The one likely column, or a standard one for each kind of media."""
    candidates, standard = _candidates(table, taken), _standard_media_columns(table)
    sounds = {name: field for name, field in standard.items() if field == "audio"}
    pictures = standard.keys() - sounds.keys()
    if len({standard[name] for name in pictures}) == len(pictures) > 1 and pictures == set(candidates):
        return standard
    if len(candidates) > 1:
        raise OptionError(f"several columns may hold the media: {name_one(candidates)}")
    if not candidates and not table.sample:  # an empty table has only its names
        candidates = [name for name in table.names if is_familiar(name)][:1]
    return _by_name(candidates) | sounds


def _by_name(columns: Sequence[str]) -> dict[str, str | None]:
    return {name: "video" if "video" in plain_name(name) else None for name in columns}


def suspect_columns(table: Table, taken: set[str | None]) -> list[str]:
    """The likely columns, and those of URLs, which need no extension to be pictures."""
    cells = [(name, cell) for row in table.sample for name, cell in row.items() if name not in taken]
    of_urls = [name for name, cell in cells if isinstance(cell, str) and _URL.fullmatch(cell)]
    return [
        name for name in dict.fromkeys([*_candidates(table, taken), *of_urls]) if name not in MEDIA_FIELDS
    ]


def _is_text_alone(table: Table, taken: set[str | None], kept: Mapping[str, str]) -> bool:
    """Whether no picture can have been missed: each other column is kept, or holds numbers or times.

    A JSON row needs no media, so there the user's own fields may be text as well.
    """

    def could_name_media(name: str) -> bool:
        cells = [row[name] for row in table.sample if name in row]
        if not cells and table.type_of:  # of the columns that are not sampled, only a nested one could
            return bool(getattr(table.type_of(name), "num_fields", 0))
        return not all(isinstance(cell, Number | date | time | timedelta | None) for cell in cells)

    others = [name for name in table.names if name and name not in taken and name not in kept.values()]
    return not suspect_columns(table, taken) and (
        table.holds_requests or not any(map(could_name_media, others))
    )


def _candidates(table: Table, taken: set[str | None]) -> list[str]:
    """The columns that are named like media or hold some. Failing that, those with a name like `path`."""
    offered = [name for name in table.names if any(name in cells for cells in table.sample)]
    cells = {name: [row.get(name) for row in table.sample] for name in offered}
    holding = [name for name in offered if _mostly_media(cells[name])]
    named = [
        name for name in offered if _MEDIA_NAME.fullmatch(plain_name(name)) and _could_be_media(cells[name])
    ]
    vague = [name for name in offered if _VAGUE_MEDIA_NAME.fullmatch(plain_name(name))]
    of_pictures = [name for name in holding if "audio" not in map(media_kind, cells[name])]
    if of_pictures or named:  # beside pictures, a column of sound counts only under its standard name
        holding = of_pictures
    embedded = [name for name in holding if not any(isinstance(cell, str) for cell in cells[name])]

    likely = [name for name in holding if name not in taken]
    # Beside embedded media, a path or URL tells where that came from. `image_2` is more media.
    beside_embedded = [name for name in named if plain_name(name).rstrip("_0123456789") in MEDIA_FIELDS]
    first_choice = [*embedded, *beside_embedded] if embedded else [*likely, *named]
    return list(dict.fromkeys(first_choice or holding or vague))


def _mostly_media(cells: Sequence[Any]) -> bool:
    filled = [listed_sources(cell) for cell in cells if not is_empty(cell)]
    return 2 * sum(media_kind(cell) is not None for cell in filled) > len(filled)


def _could_be_media(cells: Sequence[Any]) -> bool:
    return not any(isinstance(cell, int | float) for cell in cells)


def _find(names: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(matches) > 1:
        raise OptionError(f"{len(matches)} columns are called {wanted!r}; rename all but one")
    return matches[0] if matches else None


def _first_of(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next(filter(None, (_find(names, name) for name in wanted)), None)


def _require(names: Sequence[str], wanted: str, advice: str = "") -> str:
    found = _find(names, wanted)
    if found is None:
        hint = checks.did_you_mean(wanted, names)
        raise OptionError(f"there is no column {wanted!r}{hint}; it has {_listed(names)}{advice}")
    return found


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:40] if name) or "none"
