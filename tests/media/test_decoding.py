import base64
import io
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.media.samples import CODECS, data_url, noise, recorded, saved, tone
from tokenmill.errors import RequestError
from tokenmill.media import Embedded, grids, languages
from tokenmill.media.mel import log_mel
from tokenmill.media.reading import Reader, embedded
from tokenmill.media.transcript import Segment, Transcript

PHOTOS = Path(__file__).with_name("photos")


def pixels(source):
    picture = Reader().picture(source)
    decoded = picture.decode()
    assert (decoded.mode, decoded.size) == ("RGB", picture.size)
    return np.asarray(decoded)


def heard(source):
    return Reader().sound(source).decode()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(format, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (path := tmp_path / "a").write_bytes(saved(noise(24, 16), format, exif=exif))
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
        assert upright.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))
        for source in path, image, Reader().plain(image, "image"):
            np.testing.assert_array_equal(pixels(source), upright)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "PNG", {}, (204, 204, 255)),
        ("RGBA", (0, 0, 255, 51), "WEBP", {"lossless": True}, (204, 204, 255)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "WEBP", {"lossless": True}, (1, 2, 3)),
        ("RGB", (1, 2, 3), "BMP", {}, (1, 2, 3)),
        ("I;16", 0x4000, "PNG", {}, (64, 64, 64)),
        ("I;16", 0x4000, "PNG", {"transparency": 0x4000}, (255, 255, 255)),
        ("I;16", 0x4000, "TIFF", {}, (64, 64, 64)),
        ("I;16B", 0x4000, "TIFF", {}, (64, 64, 64)),
        ("I;16", 0x4000, "TIFF", {"tiffinfo": {262: 0}}, (191, 191, 191)),  # 0 is white
        ("I", 0x4000, "TIFF", {}, (64, 64, 64)),
        ("F", 0.25, "TIFF", {}, (64, 64, 64)),
        ("1", 1, "TIFF", {"compression": "group4"}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 51), "TIFF", {"compression": "tiff_lzw"}, (204, 204, 255)),
        ("CMYK", (0, 255, 255, 0), "TIFF", {}, (255, 0, 0)),
        ("RGBA", (255, 0, 0, 0), "AVIF", {}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("L", 7, "JPEG", {"quality": 100, "exif": b"Exif\0\0damaged"}, (7, 7, 7)),
    ],
)
def test_every_mode_becomes_rgb_over_white(mode, colour, format, options, expected):
    assert (pixels(saved(Image.new(mode, (5, 4), colour), format, **options)) == expected).all()


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_once(orientation, compression):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(noise(24, 16), "TIFF", exif=exif, compression=compression)
    for source in file, Image.open(io.BytesIO(file)):
        np.testing.assert_array_equal(pixels(source), pixels(saved(noise(24, 16), exif=exif)))


def test_heic_is_upright_over_white_and_in_8_bits():
    """pillow-heif wrote both: quarters of red, green, blue, and clear or black."""
    red, green, blue = 255 * np.eye(3)
    turned, deep = pixels(PHOTOS / "turned.heic"), pixels(PHOTOS / "ten_bits.heic")
    assert (turned.shape, deep.shape) == ((96, 64, 3), (64, 96, 3))
    np.testing.assert_allclose(turned[24::48, 16::32], [[blue, red], [[255] * 3, green]], atol=4)
    np.testing.assert_allclose(deep[16::32, 24::48], [[red, green], [blue, [0] * 3]], atol=4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_resizing_in_strips_gives_pillows_pixels(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(noise(900, 700), "JPEG", exif=exif)
    whole, picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))), Reader().picture(file)
    for size, way in (
        ((333, 250), Image.Resampling.LANCZOS),
        ((1000, 950), Image.Resampling.BICUBIC),
        ((950, 300), Image.Resampling.BICUBIC),  # Pillow changes the height first.
        ((672, 672), Image.Resampling.BILINEAR),  # It does so if the picture is turned upright.
    ):
        assert picture.resized(size, way).tobytes() == whole.resize(size, way).tobytes()


def test_the_forms_of_one_picture_agree():
    array = np.asarray(image := noise(9, 7))
    data = saved(image)
    lines = base64.encodebytes(data).decode().replace("\n", "\r\n")
    unpadded = base64.urlsafe_b64encode(data).decode().rstrip("=")
    forms = data, data_url(data), f"DATA:image/x;a=b;BASE64,{lines}", unpadded, image
    for form in *forms, array, array.astype(int), array / 255, array[:, ::-1][:, ::-1]:
        np.testing.assert_array_equal(pixels(form), array)
    assert Reader().picture(array).key != Reader().picture(array.reshape(9, 7, 3)).key


def png_that_claims(width, height):
    data = saved(noise(2, 2))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not a PNG"),
        (saved(noise(4, 4), "EPS"), "not a PNG"),
        (saved(noise(4, 4), "TIFF", save_all=True, append_images=[noise(4, 4)]), "several pages"),
        (saved(noise(64, 64), "TIFF")[:-900], "damaged"),
        (saved(noise(64, 64), "AVIF")[:-900], "damaged"),
        ((PHOTOS / "turned.heic").read_bytes()[:-50], "damaged"),
        (saved(noise(64, 64))[:-3000], "damaged"),
        (saved(noise(64, 64), "JPEG")[:-900], "damaged"),
        (png_that_claims(9000, 9000), "pixels"),
        (png_that_claims(12000, 12000), "pixels"),
        (png_that_claims(100000, 100000), "pixels"),
        (saved(noise(402, 2)), "times as long"),
        (recorded(tone(0.1)), "this is audio"),
        ("data:image/png;base64,ab*d", "not base64"),
        ("data:image/png,plain", "not base64"),
        ("", "not base64"),
        ("é", "not base64"),
        (7, "not int"),
        (np.zeros((3, 8, 8), "u1"), "shape"),
        (np.zeros((0, 8, 3), "u1"), "pixels"),
        (np.full((2, 2), 255.0), "floats from 0 to 1"),
        (np.full((2, 2), np.nan), "finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pictures(source, message):
    with pytest.raises(RequestError, match=message):
        pixels(source)


def test_the_pictures_of_one_request_share_a_limit():
    reader, file = Reader(), saved(Image.new("1", (8192, 8192)))
    assert {reader.picture(file).size for _ in range(16)} == {(8192, 8192)}
    with pytest.raises(RequestError, match="pixels in all"):
        reader.picture(file)


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damage_anywhere_in_a_file_is_read_or_refused():
    formats = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
    files = [(pixels, saved(noise(16, 16), f)) for f in formats]
    files += [(pixels, (PHOTOS / "turned.heic").read_bytes())]
    files += [(heard, recorded(tone(0.05), format=f)) for f in CODECS]
    draw, refused = random.Random(0), 0
    for read, data in files * 60:
        damaged = bytearray(data[: draw.choice([len(data), draw.randrange(1, len(data))])])
        for _ in range(3):
            damaged[int(draw.random() ** 3 * len(damaged))] = draw.randrange(256)
        try:
            assert np.isfinite(read(damaged)).all()
        except RequestError:
            refused += 1
    assert 0 < refused < 60 * len(files)


def test_embeddings_survive_json_and_are_checked():
    given = Embedded(np.arange(12).reshape(6, 2), (2, 3))
    again = embedded(Reader().plain(given, "image"))
    assert (again.rows.tolist(), again.grid) == (given.rows.tolist(), (2, 3))
    for bad in [np.zeros(3)], [np.zeros((0, 2))], [[[np.inf]]], [[["a"]]], [given.rows, (2, 2)]:
        with pytest.raises(RequestError):
            Embedded(*bad)


@pytest.mark.parametrize(("count", "bins"), [(100, 80), (48123, 128), (479900, 80), (600077, 80)])
def test_the_spectrogram_matches_transformers(count, bins):
    from transformers import WhisperFeatureExtractor

    samples = tone(count / 16000)[:count]
    samples += np.random.default_rng(0).normal(0, 0.01, len(samples)).astype("f4")
    whole = {"truncation": False, "padding": "longest"} if count > 480000 else {}
    theirs = WhisperFeatureExtractor(bins)(samples, sampling_rate=16000, **whole).input_features[0]
    np.testing.assert_allclose(log_mel(samples, bins, 3000), theirs.T, atol=2e-4)


def test_sizes_match_transformers():
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    class Sizes(idefics.Idefics3ImageProcessorPil):
        def resize(self, image, size, **_):
            return size.width, size.height

    def blank(width, height):
        return np.broadcast_to(0, (3, height, width))

    draw, sizes = random.Random(0), Sizes()
    for _ in range(2000):
        width, height = (int(2 ** draw.uniform(5, 12.5)) for _ in range(2))
        longest = draw.choice([512, 1536, 2048, 5000])
        first = idefics.get_resize_output_image_size(blank(width, height), longest)[::-1]
        tiled = sizes.resize_for_vision_encoder(blank(*first), 512)
        assert grids.tiled_sizes((width, height), longest, 512) == (first, tiled)
        theirs = smart_resize(height, width, 32, 1 << 16, 1 << 22)[::-1]
        assert grids.size_within((width, height), 32, 1 << 16, 1 << 22) == theirs


def test_the_languages_are_whispers():
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    assert languages.NAMES == LANGUAGES
    assert {*map(languages.code_of, ["de", "DE", " German", "de-CH", "de_AT"])} == {"de"}


def test_text_cannot_break_out_of_a_subtitle():
    segments = [
        Segment(0, 1.5, " Tom & <b>\n\nJo --> x", []),
        Segment(2, 3, " ", []),
        Segment(59.9996, 3723.04, " Bye.", []),
    ]
    transcript = Transcript("", "en", 4000, segments, 0, 0)
    assert transcript.srt() == (
        "1\n00:00:00,000 --> 00:00:01,500\nTom & <b> Jo -> x\n\n"
        "2\n00:01:00,000 --> 01:02:03,040\nBye.\n\n"
    )
    assert transcript.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nTom &amp; &lt;b&gt; Jo --&gt; x\n\n"
        "00:01:00.000 --> 01:02:03.040\nBye.\n\n"
    )
