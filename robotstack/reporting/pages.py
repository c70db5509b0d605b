"""Self-contained HTML pages: templates with escaping, and pictures that travel inside them."""

import base64
import io
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robotstack.core.files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILE = "report.html"


def write_page(path: Path, template: str, **content: Any) -> None:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(resources.files("robotstack.reporting") / "templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["percent"] = "{:.0%}".format
    write_text(path, pages.get_template(template).render(**content))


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
