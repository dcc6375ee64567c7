"""Small PDFs, written by hand, and scans of them."""

import io
import textwrap


def pdf(*pages):
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"]
    for text in pages:
        lines = "".join(
            f"({line.replace('(', '[').replace(')', ']')}) Tj T* "
            for line in textwrap.wrap(text, 78, break_on_hyphens=False)
        )
        drawing = f"BT /F 12 Tf 18 TL 60 720 Td {lines}ET"
        objects.append(f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream")
        fonts = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {fonts} /Contents {len(objects)} 0 R >>")
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects[1], parts, size = f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>", ["%PDF-1.4\n"], 9
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        parts.append(f"{number} 0 obj\n{body}\nendobj\n")
        table, size = f"{table}{size:010} 00000 n \n", size + len(parts[-1])
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{size}\n%%EOF\n"
    return "".join([*parts, table, trailer]).encode()


def scanned(data):
    """Each page as a grey JPEG, a little askew."""
    import pypdfium2

    first, *rest = (
        page.render(2).to_pil().convert("L").rotate(0.6, 2, fillcolor=255) for page in pypdfium2.PdfDocument(data)
    )
    first.save(file := io.BytesIO(), "PDF", resolution=144, save_all=True, append_images=rest)
    return file.getvalue()
