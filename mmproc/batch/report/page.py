"""A report's HTML. It has no script, and every text in it is escaped, whoever wrote that.

A line may have a `review`, from a job that checks its answers. Each field is optional:

    text       the result, in place of the answer's own text
    doubts     a sentence for each reason not to trust it
    reference  a text that the result should agree with, such as a PDF's text layer
    note       a remark that is no doubt
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import filterfalse, pairwise
from typing import Any
from urllib.parse import quote

from mmproc.batch.output.records import Record, is_cut_short
from mmproc.batch.report.pictures import Exhibit, Gallery, Thumbnail
from mmproc.processing.items.soundtracks import is_sound_left_out
from mmproc.protocols.loops import find_loop

_GROUP_ROWS = 50  # the browser lays out only the groups that are in view
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each letter counts as a word
_MARKUP = r"<!--[^<>]*-->|</?[A-Za-z|][^<>]{0,200}>|!\[[^\[\]]*\]\([^()]*\)"
_WORD = re.compile(rf"{_MARKUP}|(?P<word>[{UNSPACED}]|[^\W_{UNSPACED}]+(?:[.,]\d+)*)")

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --line: #8885; --bad: #d43c3c; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 96rem; margin: 0 auto; padding: 1rem 1.5rem; }
h1, h2, h3, p, ul, figure { margin: 0 0 .5rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.15rem; margin-top: 1.5rem; }
h3 { font-size: 1rem; grid-column: 1 / -1; }
section { content-visibility: auto; contain-intrinsic-block-size: auto 30000px; }
article { display: grid; grid-template-columns: minmax(0, 1fr) minmax(0, 1fr); gap: 0 1.5rem;
  align-items: start; padding: 1rem 0; border-top: 1px solid var(--line); }
aside { position: sticky; top: .5rem; display: flex; flex-wrap: wrap; gap: 0 .5rem; }
aside p { width: 100%; }
figure { flex: 1 1 45%; min-width: 0; }
img { display: block; max-width: 100%; height: auto; outline: 1px solid var(--line); outline-offset: -1px; }
pre { font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere;
  unicode-bidi: plaintext; margin: 0 0 .5rem; }
ul { color: var(--bad); border-left: 3px solid; padding-left: .6rem; list-style: none; }
small, figcaption, summary, .aside { font-size: 13px; font-weight: normal; opacity: .75; }
ins, del, mark { color: inherit; }
ins { background: #f5a62366; }
del { background: #d43c3c44; text-decoration: underline wavy var(--bad); }
mark { background: #8884; }
@media (max-width: 50rem) { article { grid-template-columns: minmax(0, 1fr); } aside { position: static; } }
</style>
"""


def doubts_about(record: Record) -> list[str]:
    """Why a row's result should not be trusted. A row with any is suspect."""
    review = _review(record)
    doubts = [*review.get("doubts", ()), *filterfalse(is_sound_left_out, _changes(record))]
    if record.failure:
        return [f"{record.failure.code}: {record.failure.message}", *doubts]
    if review:  # its job has judged it
        return doubts
    texts = _texts(record)
    if any(map(find_loop, texts)):
        doubts.append("The answer repeats itself.")
    if is_cut_short(record.completion):
        doubts.append("The token limit cut the answer short.")
    if not all(text.strip() for text in texts):
        doubts.append("The answer is empty.")
    return doubts


def render(
    title: str, records: Iterable[Record], count: int, suspect: int, gallery: Gallery
) -> Iterator[str]:
    """The page, piece by piece, for `count` records of which the first `suspect` are that."""
    yield f"{_HEAD}<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>\n"
    jump = ' <a href="#others">Skip to the others.</a>' if 0 < suspect < count else ""
    yield f"<p>{count:,} rows, {suspect:,} suspect.{jump}</p>\n<section hidden>"
    for number, record in enumerate(records):
        if number in (0, suspect):
            heading = '"suspect">Suspect' if number < suspect else '"others">Nothing suspect was found'
            yield f"</section>\n<h2 id={heading}</h2>\n<section>"
        elif number % _GROUP_ROWS == 0:
            yield "</section>\n<section>"
        doubts = doubts_about(record) if number < suspect else []
        yield _article(record, doubts, gallery.exhibit(record), gallery.folder.name)
    yield "</section>\n</html>\n"


def _article(record: Record, doubts: Sequence[str], exhibit: Exhibit, folder: str) -> str:
    tokens = ((record.completion or {}).get("usage") or {}).get("completion_tokens")
    heading = escape(record.row.id) + (f" <small>{escape(str(tokens))} tokens</small>" if tokens else "")
    left = "".join(_figure(picture, folder) for picture in exhibit.pictures) + _aside(exhibit.remark)
    right = "".join(f"<li>{escape(str(doubt))}</li>" for doubt in doubts)
    right = (right and f"<ul>{right}</ul>") + _result(record, exhibit.question)
    return f"<article><h3>{heading}</h3><aside>{left}</aside><div>{right}</div></article>\n"


def _figure(picture: Thumbnail, folder: str) -> str:
    address = quote(f"{folder}/{picture.name}", errors="surrogateescape")
    width, height = picture.size
    image = f'<img loading="lazy" src="{address}" width="{width}" height="{height}" alt="">'
    caption = picture.caption and f"<figcaption>{escape(picture.caption)}</figcaption>"
    return f'<figure><a href="{address}">{image}</a>{caption}</figure>'


def _aside(text: str) -> str:
    return text and f'<p class="aside">{escape(text)}</p>'


def _result(record: Record, question: str) -> str:
    review = _review(record)
    kept = {**record.fields.get("kept", {})}
    html = _aside(review.get("note") or "") if review else _aside(question)
    html += "".join(map(_aside, filter(is_sound_left_out, _changes(record))))
    html += _aside(", ".join(f"{name}: {value!s:.200}" for name, value in kept.items()))
    texts = _texts(record) if review.get("text") is None else [review["text"]]
    if not (reference := review.get("reference")):
        return html + "".join(f"<pre>{_with_loop_marked(text)}</pre>" for text in texts)

    text = "\n".join(texts)
    added, left_out = differences(text, reference)
    html += f"<pre>{_marked(text, added, 'ins')}</pre>"
    if added or left_out:
        counts = f"<ins>{len(added):,} words added</ins>, <del>{len(left_out):,} left out</del>"
        is_open = " open" if left_out and review.get("doubts") else ""
        html += f"<details{is_open}><summary>Against the text layer: {counts}</summary>"
        html += f"<pre>{_marked(reference, left_out, 'del')}</pre></details>"
    return html


def _review(record: Record) -> Mapping[str, Any]:
    return record.fields.get("review") or {}


def _changes(record: Record) -> list[str]:
    return list((record.completion or {}).get("changes", ()))


def _texts(record: Record) -> list[str]:
    """Each answer's text, and then its calls as JSON."""
    texts = []
    for choice in (record.completion or {}).get("choices", ()):
        message = choice.get("message", {})
        calls = message.get("tool_calls") or message.get("function_call")
        texts.append(
            (message.get("content") or "") + (json.dumps(calls, ensure_ascii=False) if calls else "")
        )
    return texts


def _with_loop_marked(text: str) -> str:
    loop = find_loop(text)
    return _marked(text, [(loop.start, len(text))] if loop else [], "mark")


Span = tuple[int, int]


def _marked(text: str, spans: Iterable[Span], tag: str) -> str:
    pieces, offset = [], 0
    for start, end in spans:
        pieces += [escape(text[offset:start]), f"<{tag}>{escape(text[start:end])}</{tag}>"]
        offset = end
    return "".join([*pieces, escape(text[offset:])])


def differences(text: str, reference: str) -> tuple[list[Span], list[Span]]:
    """The words that only the text has, and those that only the reference has. Their order does not count."""
    ours, theirs = _words(text), _words(reference)
    return _surplus(ours, theirs), _surplus(theirs, ours)


def _words(text: str) -> dict[Span, str]:
    words = (match for match in _WORD.finditer(text) if match["word"])
    return {word.span(): unicodedata.normalize("NFKC", word[0]).casefold() for word in words}


def _surplus(words: Mapping[Span, str], others: Mapping[Span, str]) -> list[Span]:
    """Where a word is more often than in `others`, the places whose neighbours `others` lacks are chosen."""
    extra = Counter(words.values()) - Counter(others.values())
    known_pairs = set(pairwise(["", *others.values(), ""]))
    is_known = [pair in known_pairs for pair in pairwise(["", *words.values(), ""])]
    candidates = [
        (is_known[index] + is_known[index + 1], -index, span)
        for index, span in enumerate(words)
        if extra[words[span]]
    ]
    chosen = []
    for *_, span in sorted(candidates):
        if extra[words[span]]:
            extra[words[span]] -= 1
            chosen.append(span)
    return sorted(chosen)
