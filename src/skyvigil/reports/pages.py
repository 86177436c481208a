"""Report pages: one self-contained HTML file, with all text escaped."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from skyvigil import __version__


def encode_image_uri(image: Image.Image, image_format: str = "png", **options: Any) -> str:
    """Encode `image` as a `data:` URI. `options` are passed to `Image.save`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _format_number(value: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if value is None or not math.isfinite(value) else f"{value:,.{digits}f}"


def write_page(path: Path, package: str, template: str, **values: Any) -> None:
    """Render a template of `package`, which extends the shared `page.html`."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader("skyvigil.reports")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _format_number
    page = environment.get_template(template).render(version=__version__, **values)
    path.write_text(page, encoding="utf-8", errors="replace")
