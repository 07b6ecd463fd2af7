import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.media.samples import data_url, noise, recorded, saved, tone
from tokenmill.errors import RequestError
from tokenmill.media import Embedded, grids, languages, sounds
from tokenmill.media.mel import log_mel
from tokenmill.media.reading import Reader, embedded
from tokenmill.media.transcript import Segment, Transcript


def pixels(source):
    picture = Reader().picture(source)
    decoded = picture.decode()
    assert (decoded.mode, decoded.size) == ("RGB", picture.size)
    return np.asarray(decoded)


def heard(source):
    return Reader().sound(source).decode()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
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
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("L", 7, "JPEG", {"quality": 100, "exif": b"Exif\0\0damaged"}, (7, 7, 7)),
    ],
)
def test_every_mode_becomes_rgb_over_white(mode, colour, format, options, expected):
    assert (pixels(saved(Image.new(mode, (5, 4), colour), format, **options)) == expected).all()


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
        (saved(noise(4, 4), "TIFF"), "not a PNG"),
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


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_16", 16000, 1),
        ("WAV", "ULAW", 8000, 1),
        ("WAV", "FLOAT", 96000, 6),
        ("FLAC", "PCM_24", 44100, 2),
        ("OGG", "VORBIS", 22050, 2),
        ("OGG", "OPUS", 48000, 1),
        ("MP3", None, 44100, 2),
    ],
)
def test_audio_becomes_one_channel_at_16_khz(format, subtype, rate, channels):
    frames = np.outer(tone(7, rate), np.linspace(0.5, 1.5, channels) if channels > 1 else [1])
    samples = heard(recorded(frames, rate, format, subtype))
    assert len(samples) == 7 * 16000
    assert np.abs(samples - tone(7))[1000:-1000].mean() < 0.02


def test_the_pictures_of_one_request_share_a_limit():
    reader, file = Reader(), saved(Image.new("1", (8192, 8192)))
    assert {reader.picture(file).size for _ in range(16)} == {(8192, 8192)}
    with pytest.raises(RequestError, match="pixels in all"):
        reader.picture(file)


def test_the_forms_of_one_sound_agree():
    whole = (tone(1, 8000) * 32767).astype(np.int16)
    expected = heard(recorded(whole, 8000))
    for form in (whole, 8000), (whole / 32768, 8000), Reader().plain((whole, 8000), "audio"):
        np.testing.assert_array_equal(heard(form), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(noise(2, 2)), "not WAV"),
        (b"fLaC" + bytes(100), "damaged"),
        (recorded(tone(0.1))[:30], "damaged"),
        (recorded(tone(0.1))[:44], "empty"),
        (recorded(np.array([0, np.nan]), subtype="FLOAT"), "no numbers"),
        (recorded(np.array([0, 1e30]), subtype="FLOAT"), "huge"),
        (recorded(tone(0.1), 1), "sample rate"),
        (tone(0.1), r"\(samples, rate\)"),
        ((tone(0.1), "16000"), "sample rate"),
        ((np.zeros((2, 100)), 16000), "shape"),
        ((np.zeros(100, np.int32), 16000), "16-bit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio(source, message):
    with pytest.raises(RequestError, match=message):
        heard(source)


def test_flac_from_a_pipe_does_not_know_its_length():
    file = bytearray(recorded(tone(20), format="FLAC"))
    whole = heard(file)
    file[22:26] = bytes(4)
    np.testing.assert_array_equal(heard(file), whole)
    with pytest.raises(RequestError, match="may last 10 seconds"):
        Reader().sound(file).decode(10)


def test_a_small_file_of_many_hours_is_refused():
    silence = recorded(np.zeros(1000 * (sounds.MAX_SECONDS + 1), np.int16), 1000, "FLAC")
    assert len(silence) < 1 << 16
    with pytest.raises(RequestError, match="may last"):
        heard(silence)


def test_damage_anywhere_in_a_file_is_read_or_refused():
    files = [(pixels, saved(noise(16, 16), f)) for f in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]
    files += [(heard, recorded(tone(0.05), format=f)) for f in ("WAV", "FLAC", "OGG", "MP3")]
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
