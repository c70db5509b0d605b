import csv
import shutil
import subprocess

import pytest

from robotstack.core.messages import RobotstackError
from robotstack.evaluation.statistics import paired_interval
from robotstack.evaluation.trial_report import McNemarTest
from robotstack.reporting.tables import Cell, write_tables

ODD = ["=SUM(A1)", r"\input{x} 5% & $a_b^c$ #1 ~", "[ours] <a|b> --lr", '*é "b"\nc']
CELLS = [Cell(name, (measure,), 0.5, (0.25, 0.755), 8) for name in ODD for measure in ("dark_wood", "none")]


def table(folder, stem="results"):
    with (folder / f"{stem}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_names_last_and_stay_text_in_a_spreadsheet(tmp_path):
    write_tables(tmp_path, CELLS, {ODD[1]: " @mine"})
    names = tmp_path / "names.toml"
    names.write_text(names.read_text().replace('none = "none"', 'none = "Plain, as trained"'))
    write_tables(tmp_path, CELLS)
    rows = table(tmp_path)
    assert [row["name"] for row in rows[1::2]] == ["'=SUM(A1)", "' @mine", *ODD[2:]]
    assert list(rows[1].values())[1:] == ["Plain, as trained", "0.5", "0.25", "0.755", "8"]
    line = r"{[}ours{]} \textless{}a\textbar{}b\textgreater{} -{}-lr & $50.0$ {\footnotesize$[25.0, 75.5]$} &"
    assert line in (tmp_path / "results.tex").read_text()
    names.write_text("none = 3")
    with pytest.raises(RobotstackError, match=r"names\.toml: none is 3"):
        write_tables(tmp_path, CELLS)


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="TeX is not installed"
)
def test_tex_prints_the_names_as_they_are(tmp_path):
    write_tables(tmp_path, [*CELLS, Cell(ODD[0], ("none",), -0.2, against=ODD[2], p_value=1e-5)])
    body = r"\begin{document}\input{results}\par\input{differences}\end{document}"
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}" + body)
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for shown in ODD[0], r"\input{x} 5% & $a", ODD[2], '"b" c', "50.0 [25.0, 75.5]", "20.0 p < 0.001":
        assert shown in text


def test_a_paired_difference_has_bonett_and_price_s_interval():
    wins, losses, count = 7, 1, 21
    ahead, behind = (wins + 1) / (count + 2), (losses + 1) / (count + 2)
    half = 1.959964 * ((ahead + behind - (ahead - behind) ** 2) / (count + 2)) ** 0.5
    cell = McNemarTest("A", "B", losses, wins, 0.07, count).cell(("success",))
    assert (cell.name, cell.value) == ("B", 6 / 21)
    assert cell.interval == pytest.approx((ahead - behind - half, ahead - behind + half))
    assert paired_interval([0.0] * 10)[1] > 0.2
    assert McNemarTest("A", "B", losses, wins, None, count).cell(("success",)).interval is None
