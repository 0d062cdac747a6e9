"""Pillow, with and without NumPy."""

import io

import numpy as np
from PIL import Image, ImageFilter

INPUT = "image"
EDITS = {
    "dimensions": ("image.size", "image.convert('RGB').size"),
    "thumbnail": ("reducing_gap=2.0", "reducing_gap=None"),
    "blur": ("image.filter", "image.convert('L').filter"),
    "enlarge": ("factor = 2", "factor = 3"),
    "normalise": ("np.float32", "np.float64"),
    "rotations": ("(0, 90, 180, 270)", "(0, 180)"),
    "recompress": ("quality=80", "quality=60"),
}


def dimensions(path):
    with Image.open(path) as image:
        return image.size


def thumbnail(path):
    with Image.open(path) as image:
        image.thumbnail((256, 256), reducing_gap=2.0)
        return image.size


def blur(path):
    with Image.open(path) as image:
        return image.filter(ImageFilter.BoxBlur(2)).getextrema()


def enlarge(path):
    factor = 2
    with Image.open(path) as image:
        return image.resize((image.width * factor, image.height * factor), Image.NEAREST).size


def normalise(path):
    with Image.open(path) as image:
        pixels = np.asarray(image, dtype=np.float32) / 255
    return (pixels - pixels.mean()).max()


def rotations(path):
    with Image.open(path) as image:
        views = [image.rotate(angle) for angle in (0, 90, 180, 270)]
        return [view.getpixel((0, 0)) for view in views]


def recompress(path):
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.save(buffer, "JPEG", quality=80)
    return buffer.tell()
