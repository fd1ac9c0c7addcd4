"""The classifier and the pipeline, which answer the same requests."""

import io
import os
import signal
import struct
import zlib

import numpy
import pytest
import torch

from tests.examples.support import PATIENCE, Server, refusal, until

Image = pytest.importorskip("PIL.Image")
ImageDraw = pytest.importorskip("PIL.ImageDraw")

pytestmark = [pytest.mark.hub, pytest.mark.timeout(PATIENCE)]

NAME = "microsoft/resnet-50"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with Server(folder, "classify.py") as classifier, Server(folder, "pipeline.py") as pipeline:
        yield {"classifier": classifier, "pipeline": pipeline}


@pytest.fixture(scope="module")
def whole(servers):
    """The scores that the published processor and the whole model give to an RGB image."""
    from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

    processor = ConvNextImageProcessorPil.from_pretrained(NAME)
    model = ResNetForImageClassification.from_pretrained(NAME)

    @torch.inference_mode()
    def scores(image):
        return model(**processor(image, return_tensors="pt")).logits[0].softmax(-1)

    scores.labels = model.config.id2label
    return scores


def picture(seed=0, size=(333, 260)):
    random = numpy.random.default_rng(seed)
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        x, y, width, height, *colour = random.integers(20, 220, 7).tolist()
        draw.ellipse((x, y, x + width, y + height // 2), tuple(colour))
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def scores_of(server, data):
    reply = server.http.post("/classify?top=1000", content=data)
    assert reply.status_code == 200, reply.text
    ordered = sorted(reply.json()["classes"], key=lambda row: row["class"])
    return torch.tensor([row["score"] for row in ordered])


def assert_same(scores, expected):
    torch.testing.assert_close(scores.log(), expected.log(), atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["classifier", "pipeline"])
def test_concurrent_images_match_the_whole_model(servers, whole, threads, name):
    server = servers[name]
    pictures = [picture(1), picture(2, (200, 301)), picture(3, (256, 256)), picture(4, (640, 480))]
    expected = list(map(whole, pictures))
    assert server.http.get("/health").status_code == 200
    bad = threads.submit(server.http.post, "/classify", content=b"no image")
    got = threads.map(lambda image: scores_of(server, saved(image)), pictures)
    for scores, wanted in zip(got, expected, strict=True):
        assert_same(scores, wanted)
    assert bad.result().status_code == 415

    best = server.http.post("/classify", content=saved(pictures[2])).json()["classes"]
    assert [row["label"] for row in best] == [
        whole.labels[index] for index in expected[2].topk(5).indices.tolist()
    ]


def grey():
    return saved(picture().convert("L")), picture().convert("L").convert("RGB")


def deep_grey():
    samples = numpy.asarray(picture().convert("L")).astype(numpy.uint16) * 257
    return saved(Image.fromarray(samples)), grey()[1]


def cmyk():
    data = saved(picture().convert("CMYK"), "JPEG")
    shown = Image.open(io.BytesIO(data)).convert("RGB")
    assert min(shown.getpixel((0, 0))) > 250
    return data, shown


def alpha():
    pixels = numpy.array(picture().convert("RGBA"))
    pixels[(pixels == 255).all(-1)] = 0  # The white background becomes transparent black.
    return saved(Image.fromarray(pixels)), picture()


def transparent_palette():
    image = picture().quantize(16)
    shown, background = image.convert("RGB"), image.getpixel((0, 0))
    palette = image.getpalette()
    palette[3 * background : 3 * background + 3] = 0, 0, 0
    image.putpalette(palette)
    return saved(image, "GIF", transparency=background), shown


def rotated(kind="JPEG"):
    exif, sideways = Image.Exif(), picture().transpose(Image.Transpose.ROTATE_90)
    exif[0x0112] = 6
    stored = Image.open(io.BytesIO(saved(sideways, kind)))
    return saved(sideways, kind, exif=exif), stored.transpose(Image.Transpose.ROTATE_270)


def rotated_tiff():
    return rotated("TIFF")


def thin_strip():
    return saved(Image.new("RGB", (60_000, 1), "teal")), Image.new("RGB", (256, 256), "teal")


@pytest.mark.parametrize(
    "make", [grey, deep_grey, cmyk, alpha, transparent_palette, rotated, rotated_tiff, thin_strip]
)
def test_an_image_is_read_as_a_viewer_shows_it(servers, whole, make):
    data, shown = make()
    assert_same(scores_of(servers["classifier"], data), whole(shown))


def declaring(width, height):
    """A small PNG whose header claims this size."""
    data = saved(Image.new("1", (8, 8)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "empty": (lambda: b"", 400, "empty"),
    "text": (lambda: b'{"image": "cat.jpg"}', 415, "not an image in JPEG"),
    "postscript": (lambda: saved(picture(), "EPS"), 415, "not an image in JPEG"),
    "cut JPEG": (lambda: saved(picture(), "JPEG")[:3000], 400, "truncated"),
    "cut PNG": (lambda: saved(picture())[:1000], 400, "truncated"),
    "floats": (lambda: saved(picture().convert("F"), "TIFF"), 415, "32-bit"),
    "bomb": (lambda: saved(Image.new("1", (9000, 9000))), 413, "67,108,864 pixels"),
    "larger bomb": (lambda: declaring(60_000, 60_000), 413, "67,108,864 pixels"),
    "tall bomb": (lambda: declaring(1, 60_000_000), 413, "65,535 pixels"),
    "chunked": (lambda: (bytes(1 << 20) for _ in range(21)), 413, "20,971,520 bytes"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_is_told_why(servers, case):
    make, status, cause = BAD[case]
    got, message = refusal(servers["classifier"].http.post("/classify", content=make()))
    assert got == status and cause in message


def test_a_form_or_a_bad_option_is_told_why(servers):
    post, data = servers["classifier"].http.post, saved(picture())
    status, message = refusal(post("/classify", files={"file": data}))
    assert status == 415 and "not a form" in message
    for top in "0", "1001", "many":
        status, message = refusal(post("/classify", params={"top": top}, content=data))
        assert status == 400 and "`top`" in message


def test_the_pipeline_outlives_its_second_stage(servers, whole, threads):
    server, data = servers["pipeline"], saved(picture())
    with server.paused(pool=0):
        reply = threads.submit(server.http.post, "/classify", content=data)
        until(lambda: server.pool(0)["workers_busy"])
        os.kill(server.pool(1)["pids"][0], signal.SIGKILL)
    assert refusal(reply.result())[0] == 503
    assert_same(scores_of(server, data), whole(picture()))  # It waits for the replacement.
    assert [server.pool(index)["worker_restarts"] for index in (0, 1)] == [0, 1]
