"""From a request with an image file as its body to the model's input."""

import io
import warnings

import numpy
import torch
import web
from fastapi import Request
from PIL import Image, ImageOps, UnidentifiedImageError
from resnet import CLASSES, SIDE

import aiotensor as at

MAX_BODY = 20 << 20
MAX_PIXELS = 64 << 20
MAX_SIDE = 65_535
CONNECTIONS = 256
"""Each may hold a body while it waits to be decoded."""
FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"
SHORT_SIDE = 256

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module="PIL")  # Clients' odd files must not fill the log.
warnings.simplefilter("error", Image.DecompressionBombWarning)


async def read(request: Request) -> tuple[torch.Tensor, int]:
    """The image, and how many classes the client wants."""
    top = request.query_params.get("top", "5")
    if not (top.isdecimal() and len(top) < 10 and 1 <= int(top) <= CLASSES):
        raise web.Refused(f"`top` must be a whole number from 1 to {CLASSES}")
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise web.Refused("send the file itself as the body, not a form: --data-binary @FILE", 415)
    body = await web.read_body(request, MAX_BODY)
    return await decode(body), int(top)


@at.offload(concurrency=2)
def decode(data: bytes) -> torch.Tensor:
    """The middle of the picture as a viewer shows it: `SIDE` by `SIDE` by 3 bytes."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if max(image.size) > MAX_SIDE:
            raise web.Refused(f"the image has a side of more than {MAX_SIDE:,} pixels", 413)
        image.draft(None, (4 * SHORT_SIDE, 4 * SHORT_SIDE))  # A large JPEG is read at a fraction.
        ImageOps.exif_transpose(image, in_place=True)
        image = as_rgb(image)
    except web.Refused:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise web.Refused(f"the image has more than {MAX_PIXELS:,} pixels", 413) from None
    except UnidentifiedImageError:
        raise web.Refused(f"the body is not an image in {', '.join(FORMATS)}", 415) from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise web.Refused(f"the image is damaged: {error}") from None
    return torch.from_numpy(numpy.array(middle(image)))


def as_rgb(image: Image.Image) -> Image.Image:
    # `convert` alone would clip deep samples to white, and uncover transparent pixels.
    if image.mode in ("I", "F"):
        raise web.Refused("signed and 32-bit samples have no set range: send 8 or 16 bits", 415)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def middle(image: Image.Image) -> Image.Image:
    """The model's resize and crop. A thin strip is cut first: whole, it would take gigabytes."""
    short = min(image.size)
    image = centre(image, *(min(side, 8 * short) for side in image.size))
    width, height = (SHORT_SIDE * side // short for side in image.size)
    return centre(image.resize((width, height), Image.Resampling.BICUBIC), SIDE, SIDE)


def centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
