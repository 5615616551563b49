"""`make colab`: write the repository's URL into the notebooks, which Colab opens alone."""

import os
import re
import sys
import tomllib
from pathlib import Path

from helpers import files
from helpers.running import notebooks

COLAB = "https://colab.research.google.com"
START, END = "<!-- badges -->", "<!-- /badges -->"


def _set(path: Path, name: str, url: str) -> None:
    """Change the first `name = "..."` in the file, if any. In an .ipynb, quotes are escaped."""
    text, times = path.read_text(encoding="utf-8"), path.stat()
    files.write(path, re.sub(rf'(\b{name} = \\?")[^"\\]*', rf"\g<1>{url}", text, count=1))
    os.utime(path, (times.st_atime, times.st_mtime))  # they tell which twin was edited last


def _add_badges(repository: str) -> None:
    """In place of any earlier ones, or else at the README's end."""
    badge = f"![Open in Colab]({COLAB}/assets/colab-badge.svg)"
    folder = f"{COLAB}/github/{repository}/blob/main/notebooks"
    badges = "".join(f"- [{badge}]({folder}/{name}.ipynb) {name}\n" for name in notebooks.EVERY)
    section = f"{START}\n## Open in Colab\n\n{badges}{END}"
    readme = files.ROOT / "README.md"
    text, found = re.subn(f"{START}.*{END}", section, readme.read_text("utf-8"), flags=re.S)
    files.write(readme, text if found else f"{text}\n{section}\n")


def link(url: str = "") -> None:
    """The URL is kept in pyproject.toml, so it need be given only once."""
    project = files.ROOT / "pyproject.toml"
    url = url or tomllib.loads(project.read_text(encoding="utf-8"))["tool"]["colab"]["repository"]
    if not re.fullmatch(r"(https|ssh|file)://[\w.~:/@+%-]+", url):
        raise ValueError("Give the repository's git URL: make colab URL=https://HOST/OWNER/NAME")
    _set(project, "repository", url)
    for name in notebooks.EVERY:
        for path in filter(Path.exists, notebooks.pair(name)):
            _set(path, "REPOSITORY", url)
    if github := re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(\.git)?/?", url):
        _add_badges(github[1])
    else:
        print("No badges were written: Colab opens notebooks by link from GitHub only.")


if __name__ == "__main__":
    try:
        link(*sys.argv[1:])
    except ValueError as error:
        sys.exit(f"error: {error}")
