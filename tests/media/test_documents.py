import asyncio
import sys

import pytest

from jaxserve.media import confined, documents
from jaxserve.protocol import InvalidRequest
from tests.media import cases
from tests.media.pdfs import pdf, scanned

TEXT = "Café “Løkka” opens at 9.\n\nSecond paragraph."


def read(data, name="file"):
    async def both():
        await documents.check(data, name)
        return await documents.read(data, name)

    return asyncio.run(both())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_is_read_however_it_was_saved(encoding, ending):
    assert read(f"{TEXT}  \n\n".replace("\n", ending).encode(encoding), "notes.md") == [(None, TEXT)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TIFF", "BMP", "GIF"])
def test_a_scanners_picture_is_recognized_with_all_its_pages(kind):
    import pypdfium2

    first, second = (
        page.render(2).to_pil().convert("L") for page in pypdfium2.PdfDocument(pdf("Bees fly.", "Fish swim."))
    )
    more = {"save_all": True, "append_images": [second]} if kind == "TIFF" else {}
    assert read(cases.saved(first, kind, **more)) == [(1, "Bees fly."), (2, "Fish swim.")][: 1 + bool(more)]


def test_a_stray_nul_is_dropped():
    assert read(b"Bees make honey.\0\n")[0].text == "Bees make honey."


def test_html_gives_what_a_reader_sees():
    page = """<html><head><meta charset="koi8-r"><style>p {}</style><script>var a = "<p>no</p>"</script></head>
    <body><div hidden><div>no</div>no</div><h1>Меню<span style="DISPLAY: none">no</span></h1><p>Fish &amp; <b>chi</b>ps,
    daily<br>£4<table><tr><td>a<td>b</table>"""
    ((_, text),) = read(page.replace("£", "&pound;").encode("koi8-r"))
    assert [line for line in text.split("\n") if line] == ["Меню", "Fish & chips, daily", "£4", "a b"]


def test_a_pdf_keeps_its_page_numbers_past_a_blank_page():
    assert read(pdf("First page.", "", "Third page."), "wrongly named.txt") == [(1, "First page."), (3, "Third page.")]


def test_a_scan_is_recognized():
    ((number, text),) = read(
        scanned(pdf("The boiler was last serviced on 14 March, and the next visit is due in a year."))
    )
    assert (number, cases.words(text)[:8]) == (1, cases.words("The boiler was last serviced on 14 March"))


@pytest.mark.parametrize(
    ("data", "name", "told"),
    [
        (b"", "a.txt", "is empty"),
        (b" \n\n", "a.txt", "holds no text"),
        (pdf("Some text.")[:300], "a.pdf", "is not a whole PDF"),
        (b"not one", "a.pdf", "is not a whole PDF"),
        (pdf(*[""] * 5001), "a.pdf", "has 5001 pages; the limit is 5000"),
        (b"PK\3\4\x14\0\6\0\x08\0\0\0!\0" + bytes(range(256)), "a.docx", "save it as one of those"),
        (cases.saved(cases.picture((90, 70)))[:900], "a.png", "the image is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, name, told):
    with pytest.raises(InvalidRequest, match=told):
        read(data, name)


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("work(lambda: bytearray(2**32))", "needs more than 2048 MiB"),
        ("import time; time.sleep(60)", "could not be read within 2 s"),
        ("import os; os.kill(os.getpid(), 9)", "is damaged"),
    ],
)
def test_a_worker_that_swells_hangs_or_dies_costs_one_refusal(code, told):
    command = [sys.executable, "-c", f"from jaxserve.media.confined import work; {code}"]
    with pytest.raises(InvalidRequest, match=told):
        asyncio.run(confined.run(command, b"", "the file", 2))
