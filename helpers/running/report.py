"""paper.html: the executed notebooks' cells tagged `report-N`, in order of N, without code."""

import re
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbconvert import HTMLExporter

from helpers import files

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Planning in transformers, regenerated</title>
<style>
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem; font: 17px/1.55 Georgia, serif; }
h1, h2, h3, table { font-family: system-ui, sans-serif; } h2 { margin-top: 2.2rem; }
img { max-width: 100%; height: auto; display: block; margin: 1rem auto; }
table { border: 0; border-collapse: collapse; font-size: 13px; margin: 1rem 0; }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: 3px 9px; text-align: left; }
pre { white-space: pre-wrap; } .output_html { overflow-x: auto; } .anchor-link { display: none; }
</style>
<h1>Planning in transformers, regenerated</h1>
<p>A reproduction of <i>Interpreting Planning in Transformers</i> (Sheshadri, Levoso, Nanda, Kran
and Barez, 2023). Figures 1 to 5 keep that paper's numbers. The notebooks beside this page hold the
code and the details of each method.</p>
BODY
</html>
"""


def write(out: Path, names: Sequence[str]) -> None:
    chosen = [
        (int(match[1]), cell)
        for name in names
        for cell in nbformat.read(out / f"{name}.ipynb", 4).cells
        for tag in cell.metadata.get("tags", ())
        if (match := re.fullmatch(r"report-(\d+)", tag))
    ]
    cells = [cell for _, cell in sorted(chosen, key=lambda pair: pair[0])]
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    exporter = HTMLExporter(
        template_name="basic",  # the others load scripts from the network
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    body, _ = exporter.from_notebook_node(nbformat.v4.new_notebook(cells=cells))
    files.write(out / "paper.html", PAGE.replace("BODY", body))
