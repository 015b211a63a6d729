"""The page of pictures that `alexnet check` writes."""

import re
from pathlib import Path

from alexnet_jax.errors import UserError
from alexnet_jax.files import cache_folder
from alexnet_jax.inference.checking import TINY, Check
from alexnet_jax.report import findings
from alexnet_jax.report.html import TEMPLATES, earlier_page, write_page


def page_path(data: str, out: Path | None = None) -> Path:
    """`out`; or else a name in the working folder, unless that is part of the data. Others' files are refused."""
    if out is None:
        source = Path(data).expanduser().resolve()
        folder = cache_folder() if Path.cwd().is_relative_to(source) else Path()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        out = folder / f"check-{re.sub(r'\W+', '_', source.name)[:40]}.html"
    if not out.parent.is_dir():
        raise UserError(f"There is no folder {out.parent} for the page. Make it, or choose another --out.")
    earlier_page(out)
    return out


def write_check(check: Check, data: str, path: Path) -> None:
    """The page holds photos and their names, so only its owner can read it."""
    earlier_page(path)
    title = Path(data).expanduser().resolve().name
    page = TEMPLATES.get_template("check.html").render(check=check, title=title, tiny=TINY, findings=findings)
    write_page(path, page, owner_only=True)
