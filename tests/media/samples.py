"""Pictures and speech that the tests make for themselves."""

import base64
import io
import subprocess
from functools import cache

import numpy as np
import soundfile
from PIL import Image, ImageDraw

SENTENCE = "The quick brown fox jumps over the lazy dog."
GERMAN = "Guten Morgen, wie geht es Ihnen heute? Ich habe ein kleines Haus in der Stadt.", "de"
STORY = (
    "Good morning, and welcome to the station. The next train will leave at seven o'clock. "
    "Please keep your bags with you at all times. The weather today is cold and clear. "
    "We hope that you will have a very good day. There is a small shop on the first floor. "
    "You can buy coffee, bread and milk there. Children must stay with their parents. "
    "The doors will close in one minute. If you need help, please ask the people in blue. "
    "Thank you for your time, and we will see you again next week."
)


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    )


def disc(colour, size=(640, 480)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data, type="image/png"):
    return f"data:{type};base64,{base64.b64encode(data).decode()}"


def recorded(samples, rate=16000, format="WAV", subtype=None):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, samples[0].size, subtype, format=format) as out:
        for start in range(0, len(samples), 1 << 14):  # its Vorbis encoder needs short writes
            out.write(samples[start : start + (1 << 14)])
    return file.getvalue()


def tone(seconds, rate=16000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


@cache
def spoken(text, voice="en-us"):
    """A WAV file at 22050 Hz."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


def asking(text, *media, kind="image"):
    parts = [{"type": kind, kind: item} for item in media]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
