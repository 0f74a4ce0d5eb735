"""What a line was made from, beyond its row: the local files that the row names, and the model's weights.

A line's `provenance` may have these, and a line that lacks one is not checked for it:

    files      [{"path", "size", "digest", "stat"}, ...]   each path as the row spells it, if that is relative
    weights    {"digest", "stat"}
    document   {"pages", "is_pdf"}                         of the file that the row has pages of
    input      {"path", "options", "is_redacted"}          on a run's first answer only; for `mmproc report`
    backend, dtype, quantization                           for the user; a job may resume with others

`digest` decides whether content has changed. `stat` only saves the reading: while it is the same, so is that.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mmproc.batch.cells import to_json
from mmproc.batch.output.records import Record
from mmproc.batch.rows.fingerprints import PAGE_ID, WINDOW_ID, readable_digest, settled_stat, stat_of
from mmproc.batch.rows.kinds import kind_of_name
from mmproc.batch.rows.row import digest_of
from mmproc.batch.rows.sources import RowSource
from mmproc.batch.scratch import DiskDict
from mmproc.media import MediaPolicy, is_object_url
from mmproc.media.sources.urls import printable

_FREE_TEXT_OPTIONS = ("prompt", "prompt_template", "system")
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]{1,15}://\S+", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(KEY|KEY_ID|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 4  # a shorter one is in most texts by chance

PageCounts = DiskDict[tuple[int, bool, bool]]
"""What `rows.pages.Counted` gives, by id."""


class Provenance:
    """Holds the lines of an output against the files and weights that a job has now."""

    def __init__(self, weights: Sequence[Path], policy: MediaPolicy, page_counts: PageCounts) -> None:
        self._page_counts = page_counts
        self._base_dir = os.fspath(policy.base_dir or "")
        self._weights = weights
        stats = [settled_stat(path.stat()) for path in weights]
        self._weights_stat = None if None in stats else digest_of(stats)
        self._weights_digest: str | None = None

    def weights(self) -> dict[str, Any]:
        """The `weights` of a new line. They are read once, and not at all if a line had their `stat`."""
        if self._weights_digest is None:
            self._weights_digest = digest_of([(path.name, readable_digest(path)) for path in self._weights])
        return {"digest": self._weights_digest, "stat": self._weights_stat}

    def recall(self, record: Record, is_checked: bool) -> None:
        """Learn what a line knows that would otherwise be read again, or can no longer be.

        `is_checked` says that the job is refused if one of the line's files has changed.
        """
        weights = record.provenance.get("weights")
        if weights and self._weights_stat and weights["stat"] == self._weights_stat:
            self._weights_digest = weights["digest"]

        is_unchanged = is_checked and "files" in record.provenance
        if page := PAGE_ID.fullmatch(record.row.id):
            # An earlier release kept no count, so its last finished page has to stand for one.
            guess = {"pages": int(page["number"]), "is_pdf": kind_of_name(page["file"]) != "tiff"}
            document, known = record.provenance.get("document", guess), self._page_counts.get(page["file"])
            if known is None or document["pages"] > known[0]:
                count = document["pages"], document["is_pdf"], is_unchanged and document is not guess
                self._page_counts.put(page["file"], count)
        elif (window := WINDOW_ID.fullmatch(record.row.id)) and "duration" in record.fields:
            key, length = (
                f"{window['file']}#t",
                (round(1000 * record.fields["duration"]), False, is_unchanged),
            )
            if is_unchanged or self._page_counts.get(key) is None:
                self._page_counts.put(key, length)
        elif document := record.provenance.get("document"):
            self._page_counts.add(record.row.id, (document["pages"], document["is_pdf"], is_unchanged))
        elif is_unchanged:
            self._page_counts.add(record.row.id, (1, False, True))

    def changed_files(self, record: Record) -> Iterator[str]:
        return changed_files(record, self._base_dir)

    def is_of_a_deleted_file(self, record: Record) -> bool:
        """Whether a line's row stood for a file in a folder, or for a part of one, and left with it."""
        part = PAGE_ID.fullmatch(record.row.id) or WINDOW_ID.fullmatch(record.row.id)
        name = part["file"] if part else record.row.id
        return any(
            posixpath.normpath(file["path"]) == name
            and not os.path.exists(os.path.join(self._base_dir, file["path"]))
            for file in record.provenance.get("files", ())
        )


def changed_files(record: Record, base_dir: str | Path) -> Iterator[str]:
    """The paths of a line's files that now hold something else. One that is gone is not among them."""
    for file in record.provenance.get("files", ()):
        path = os.path.join(base_dir, file["path"])
        try:
            status = os.stat(path)
        except OSError:
            continue
        if stat_of(status) != file["stat"] and (
            status.st_size != file["size"] or readable_digest(path) != file["digest"]
        ):
            yield os.path.normpath(path)


def describe_input(source: RowSource, output: Path) -> dict[str, Any] | None:
    """The `input` of a line. A path starts from the output's folder, so that the two can move together."""
    if source.location is None:
        return None
    options = {
        name: value for name, value in asdict(source.options).items() if value not in (None, (), False)
    }
    if not isinstance(options.get("pages", ""), str):
        options["pages"] = to_json(list(pages) if isinstance(pages := options["pages"], range) else pages)
    texts = {name: _without_secrets(options[name]) for name in _FREE_TEXT_OPTIONS if name in options}
    recorded: dict[str, Any] = {"options": options | texts}
    if recorded["options"] != options:
        recorded["is_redacted"] = True
    if is_object_url(source.location):  # it has lost its credentials and query already
        return {"path": source.location, **recorded}
    given = Path(source.location)
    path = os.path.relpath(given.parent.resolve() / given.name, output.resolve().parent)
    return {"path": path, **recorded}


def _without_secrets(text: str) -> str:
    """Outputs are passed around, so a text loses the environment's keys, and its URLs' secret parts."""
    secrets = [value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _URL_IN_TEXT.sub(lambda url: printable(url[0]), text)


class RecordedInput(NamedTuple):
    """Where a job's rows came from."""

    location: str
    options: dict[str, Any]
    is_redacted: bool
    """Whether a text lost a secret, so that these options give rows with other digests."""


def recorded_input(record: Record, output: Path) -> RecordedInput | None:
    """The job's input, if this line has it."""
    if (recorded := record.provenance.get("input")) is None:
        return None
    path = recorded["path"]
    location = path if is_object_url(path) else os.path.normpath(output.resolve().parent / path)
    return RecordedInput(location, recorded["options"], recorded.get("is_redacted", False))
