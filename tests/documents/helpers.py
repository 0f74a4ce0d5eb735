"""Pages whose text is known, and a server that answers as a test's model would."""

import base64
import io
import json
import threading
from contextlib import contextmanager

from PIL import Image

from mmproc.recipes import Block, Recipe
from tests.batch.test_remote import StandIn
from tests.media.pdfs import pdf

FONT = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
PROSE = [
    "The garden gave more this year than in any year before it,",
    "although the spring was cold and the summer came late.",
    "We weighed 148 kilograms of tomatoes and 62 of beans.",
]


def lines(*texts, top=700, size=12):
    """A page's content, with a line of text every 18 points."""
    return " ".join(f"BT /F {size} Tf 72 {top - 18 * n} Td ({text}) Tj ET" for n, text in enumerate(texts))


def write_pdf(path, *contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pdf(contents, FONT, size=(612, 792)))
    return path


def read_pages(folder):
    return {
        line["custom_id"]: line for line in map(json.loads, (folder / "pages.jsonl").read_text().splitlines())
    }


def parts_of(body):
    """A request's prompt and its picture."""
    content = body["messages"][-1]["content"]
    (url,) = (part["image_url"]["url"] for part in content if part["type"] == "image_url")
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return "".join(part.get("text", "") for part in content), picture


@contextmanager
def answering(answer):
    """A server whose model writes `answer(body)`: a text, or a text and its finish reason."""

    def reply(body):
        written = answer(body)
        text, reason = (written, "stop") if isinstance(written, str) else written
        message = {"role": "assistant", "content": text}
        return 200, {"choices": [{"index": 0, "message": message, "finish_reason": reason}]}

    with StandIn() as server:
        server.reply = reply
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


def shouted(answer):
    return [Block("text", answer.upper())]


SHOUTING = Recipe(name="shouting", prompt="Read it.", parse=shouted, longest_side=280)
