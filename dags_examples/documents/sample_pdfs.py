"""Makes PDFs of different lengths, each of random words on one of three topics."""

import ctypes
import random
from pathlib import Path

import pypdfium2 as pdfium
import pypdfium2.raw as raw

TOPICS = {
    "astronomy": "orbit comet galaxy telescope nebula planet eclipse gravity quasar spectrum",
    "baking": "flour yeast oven butter dough crust sugar knead pastry ferment",
    "sailing": "keel rudder harbour mast anchor tide hull compass rigging breeze",
}


def make_pdfs(folder: Path, count: int = 9) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    for number in range(count):
        topic, words = list(TOPICS.items())[number % len(TOPICS)]
        with pdfium.PdfDocument.new() as document:
            for _ in range(2 + 4 * number):
                lines = [" ".join(generator.choices(words.split(), k=10)) for _ in range(40)]
                add_page(document, lines)
            document.save(folder / f"{topic}-{number}.pdf")


def add_page(document: pdfium.PdfDocument, lines: list[str]) -> None:
    page = document.new_page(595, 842)
    for row, line in enumerate(lines):
        text = raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 11)
        encoded = ctypes.create_string_buffer((line + "\0").encode("utf-16-le"))
        raw.FPDFText_SetText(text, ctypes.cast(encoded, raw.FPDF_WIDESTRING))
        raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 60, 780 - 18 * row)
        raw.FPDFPage_InsertObject(page, text)
    page.gen_content()
    page.close()
