"""Embeds each page of a folder of PDFs: pypdfium2, then all-MiniLM-L6-v2."""

import random
import sys
from pathlib import Path

import running

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read_pages(row):
    import pypdfium2 as pdfium

    try:
        with pdfium.PdfDocument(row["path"]) as document:
            texts = [page.get_textpage().get_text_range(errors="replace") for page in document]
    except (pdfium.PdfiumError, OSError) as error:
        print(f"Skipping {row['path']}: {error}", file=sys.stderr)
        return []
    return [
        {"path": row["path"], "page": n, "text": t} for n, t in enumerate(texts, 1) if t.strip()
    ]


class Embed:
    def __init__(self):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(MODEL)
        self.model.max_seq_length = 512

    def __call__(self, batch):
        texts = list(batch["text"])
        vectors = self.model.encode(texts, batch_size=len(texts))
        return {"path": batch["path"], "page": batch["page"], "embedding": vectors}


def pages(paths, gpus=0, batch_size=32, **options):
    """An ordinary Ray Data pipeline."""
    import ray.data

    return (
        ray.data.from_items([{"path": path} for path in paths], override_num_blocks=len(paths))
        .flat_map(read_pages, num_cpus=0.5)
        .map_batches(
            Embed,
            batch_size=batch_size,
            num_cpus=1,
            num_gpus=1 if gpus else 0,
            **{"compute": ray.data.ActorPoolStrategy(min_size=1)} | options,
        )
    )


def steered(paths, gpus, watch=True):
    from trident_flows.ray_data import adapt

    return adapt(
        pages(paths, gpus), name="pdfs", tune={Embed: {"batch_size": (1, 128)}}, watch=watch
    )


def make_samples(folder, decks=24, reports=4):
    """Slides of a few words, then reports of full pages, then slides again."""
    import pypdfium2 as pdfium

    sys.path.insert(0, str(Path(__file__).parents[1] / "documents"))
    from sample_pdfs import TOPICS, add_page

    generator, words = random.Random(0), " ".join(TOPICS.values()).split()
    slides, report = (128, 1, 4), (64, 40, 10)
    shapes = [slides] * (decks // 2) + [report] * reports + [slides] * (decks - decks // 2)
    for number, (count, lines, length) in enumerate(shapes):
        with pdfium.PdfDocument.new() as document:
            for _ in range(count):
                add_page(
                    document, [" ".join(generator.choices(words, k=length)) for _ in range(lines)]
                )
            document.save(folder / f"{number:03}.pdf")


if __name__ == "__main__":
    running.main(__doc__, {".pdf"}, make_samples, steered)
