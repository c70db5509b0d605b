"""This module writes self-contained HTML pages: escaped templates, with their pictures inside them."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from robotstack.core.files import write_text
from robotstack.core.messages import RobotstackError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILE = "report.html"
_PAGE_MARK = b'<meta name="generator" content="robotstack">'
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("robotstack.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = "{:.0%}".format


def write_page(path: Path, template: str, **content: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(**content))


def require_own_page(path: Path) -> None:
    """Refuse to overwrite any file but a page that we wrote."""
    if path.is_dir():
        raise RobotstackError(f"{path} is a folder. Give --out the name of an .html file.")
    if path.exists():
        with path.open("rb") as file:
            if _PAGE_MARK not in file.read(1000):
                raise RobotstackError(f"{path} exists, and is not one of our pages. Choose another --out.")


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def new_figure(width: float = 9.0, height: float = 3.0) -> "Figure":
    """Sizes are in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def figure_uri(figure: "Figure") -> str:
    return data_uri(figure_png(figure), "image/png")


def figure_png(figure: "Figure") -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
