"""URLs are tested against a mock resolver and transport: nothing here opens a connection."""

import asyncio
import base64
import io

import httpx
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage import MoorageError
from moorage.core.requests import Image
from moorage.engines.media import decode_image
from moorage.tasks.media import Fetcher, MediaLoader
from support.running import refusal
from support.tiny import picture

PUBLIC = "93.184.216.34"
PNG = picture()


class Web:
    def __init__(self, hosts, respond=None):
        self.hosts, self.requests = hosts, []
        self.respond = respond or (
            lambda request: httpx.Response(200, stream=httpx.ByteStream(PNG))
        )

    async def resolve(self, host):
        return self.hosts.get(host, [host])

    def handle(self, request):
        self.requests.append(request)
        return self.respond(request)

    def fetch(self, url, limit=10_000, **options):
        fetcher = Fetcher(
            resolve=self.resolve, transport=httpx.MockTransport(self.handle), **options
        )
        return asyncio.run(fetcher.fetch(url, limit))


def test_the_connection_goes_to_the_address_that_was_checked():
    web = Web({"pictures.test": [PUBLIC]})
    assert web.fetch("https://pictures.test/a.png?sig=1") == PNG
    (request,) = web.requests
    assert str(request.url) == f"https://{PUBLIC}/a.png?sig=1"
    assert request.headers["host"] == request.extensions["sni_hostname"] == "pictures.test"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.5", "172.16.0.1", "192.168.1.1", "169.254.0.9", "100.64.0.1"),
        *("0.0.0.0", "224.0.0.1", "::1", "fd00::1", "fe80::1", "::ffff:10.0.0.5", "::10.0.0.5"),
        *("64:ff9b::a00:5", "2002:a00:5::"),
    ],
)
def test_a_private_address_is_refused_directly_and_after_a_redirect(address):
    redirect = httpx.Response(302, headers={"location": "http://inner.test/"})
    web = Web({"outer.test": [PUBLIC], "inner.test": [PUBLIC, address]}, lambda request: redirect)
    assert refusal(web.fetch, "http://inner.test/").code == "url-refused"
    assert refusal(web.fetch, "http://outer.test/").code == "url-refused"
    assert [request.headers["host"] for request in web.requests] == ["outer.test"]


def test_a_trusted_host_may_be_private():
    assert (
        Web({"store.test": ["10.0.0.5"]}).fetch("http://store.test/", trusted_hosts=["store.test"])
        == PNG
    )


@pytest.mark.parametrize(
    ("location", "code"), [("file:///a.png", "url-refused"), ("/again", "url-failed")]
)
def test_redirects_end(location, code):
    web = Web({}, lambda request: httpx.Response(302, headers={"location": location}))
    assert refusal(web.fetch, f"http://{PUBLIC}/").code == code


@pytest.mark.parametrize(("pause", "code"), [(0, "media-too-large"), (60, "url-failed")])
def test_an_endless_or_stalled_download_is_cut_off(pause, code):
    async def endless():
        while True:
            yield bytes(1000)
            await asyncio.sleep(pause)

    web = Web({}, lambda request: httpx.Response(200, content=endless()))
    assert refusal(web.fetch, f"http://{PUBLIC}/", seconds=0.05 if pause else 60).code == code


def load(source):
    web = Web({})
    fetcher = Fetcher(resolve=web.resolve, transport=httpx.MockTransport(web.handle))
    return asyncio.run(MediaLoader(fetcher).image(source))


@pytest.mark.parametrize(
    "source",
    [
        PNG,
        base64.b64encode(PNG).decode(),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png;base64," + base64.b64encode(PNG).decode(),
        f" http://{PUBLIC}/a.png\n",
    ],
    ids=["bytes", "base64", "wrapped", "urlsafe", "data-uri", "url"],
)
def test_every_spelling_gives_the_same_image(source):
    assert load(source).data == PNG


def test_a_path_is_never_opened(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for source in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        assert refusal(load, source).code == "invalid-image"


@pytest.mark.parametrize("size", [(8000, 8000), (20_000, 20_000), (5000, 2)])
def test_a_huge_image_is_refused_from_its_header(size):
    file = io.BytesIO()
    PIL.Image.new("1", size).save(file, "PNG")
    assert refusal(load, file.getvalue()).code == "media-too-large"


@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"]),
    st.integers(0, 200),
    st.binary(max_size=6),
)
def test_a_damaged_image_is_decoded_or_named(kind, at, noise):
    whole = picture(size=(8, 8), kind=kind)
    try:
        assert decode_image(load(whole[:at] + noise + whole[at + 4 :])).mode == "RGB"
    except MoorageError as error:
        assert error.finding.code in ("invalid-image", "media-too-large")


def test_a_phone_photo_is_turned_upright_and_transparency_is_white():
    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(file, "PNG", exif=exif)
    decoded = decode_image(Image(file.getvalue()))
    assert (decoded.size, decoded.getpixel((0, 0))) == ((2, 4), (255, 255, 255))
