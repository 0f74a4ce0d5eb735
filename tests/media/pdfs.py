"""PDFs written by hand, so that what each page shows is known without any renderer."""

RED_CORNER = "1 0 0 rg 0 72 72 72 re f"  # the top left inch of a page of 3 by 2 inches


def stream(content, entries=""):
    content = content.decode("latin-1") if isinstance(content, bytes) else content
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def pdf(contents=(RED_CORNER,), page="", size=(216, 144), catalog="", trailer="", objects=()):
    """A page for each content stream. `objects` are numbered from 3, and other texts join dictionaries."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(contents)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} /MediaBox [0 0 {size[0]} {size[1]}] >>",
        *objects,
    ]
    for content in contents:
        bodies += [f"<< /Type /Page /Parent 2 0 R /Contents {len(bodies) + 2} 0 R {page} >>", stream(content)]
    text, index = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + index + end).encode("latin-1")


def greys(count):
    """Page n is all of the grey n, counted modulo 256."""
    return pdf([f"{n % 256 / 255:.4f} g 0 0 216 144 re f" for n in range(count)])
