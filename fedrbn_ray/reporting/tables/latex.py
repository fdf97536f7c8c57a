"""Tables and figures as LaTeX floats, for a paper of one column or two."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedrbn_ray.reporting.labels import ROLES, method_name
from fedrbn_ray.reporting.tables.table import Table
from fedrbn_ray.utils.text import printable

_GREEK = {char: unicodedata.name(char).split()[-1].lower() for char in "αβγδεηθκμνπρστφψω"}
_GREEK["λ"] = "lambda"  # Unicode spells it otherwise.
_ESCAPES = (
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After a line's end they would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "-{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "∞": r"$_\infty$", "†": r"$^\dagger$"}
    | {char: f"$\\{name}$" for char, name in _GREEK.items()}
)
_ROWS_A_PAGE, _ROWS_OF_A_HEAD, _ROWS_OF_NOTES = 36, 4, 16
_HEADING, _LABEL = 11, 34  # Characters on a line.
_BREAK, _GAP = r" \\ ", " \\\\ \\addlinespace\n"
_FITTED = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_CHARACTERS_IN_A_COLUMN = 60


def escape(text: str) -> str:
    text = re.sub(r"(?<!\w)'(?=\w)", "`", printable(text))
    text = "".join(_ESCAPES.get(char, char) for char in text)
    # Only two hyphens in a row make a dash, and one before a number is a minus sign.
    return re.sub(r"^-(?=\d+\.\d$)", "$-$", re.sub(r"-\{\}(?!-)", "-", text))


def beyond_pdflatex(text: str) -> bool:
    return any(ord(char) > 0x17F and char not in _ESCAPES for char in text)


def to_latex(table: Table) -> str:
    """Returns a float for each page of the table. They need the packages booktabs and graphicx."""
    blocks = [_for_a_paper(block) for block in table.readable()]
    columns = zip(blocks[0].header, *blocks[0].texts, strict=True)
    wide = sum(max(map(len, column)) + 2 for column in columns) > _CHARACTERS_IN_A_COLUMN
    pages: list[list[str]] = []
    room = 0
    for block in blocks:
        rows = [
            [rf"\textbf{{{escape(t)}}}" if bold else _stacked(t, _LABEL, "l") for t, bold in row]
            for row in block.cells
        ]
        height = max(1 + cell.count(_BREAK) for row in rows for cell in row)
        for start in range(0, len(rows), most := _ROWS_A_PAGE // height):
            if (needed := height * len(part := rows[start : start + most])) > room:
                pages.append([])
                room = _ROWS_A_PAGE
            pages[-1].append("\n".join(_tabular(block, part)))
            room -= needed + _ROWS_OF_A_HEAD
    if len(" ".join(table.all_notes)) > (room + _ROWS_OF_NOTES) * _CHARACTERS_IN_A_COLUMN * (
        1 + wide
    ):
        pages.append([])  # For the notes alone.
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for place, page in enumerate(pages):
        caption = f"{table.title} (continued)." if place else f"{table.title}. {table.protocol}"
        notes = table.all_notes if page is pages[-1] else []
        body = [
            rf"\caption{{{escape(caption.strip())}}}",
            *([rf"\label{{tab:{table.stem}}}"] if table.stem and not place else []),
            r"\smallskip\small",
            *(
                [_FITTED, r"\begin{tabular}{@{}l@{}}", _GAP.join(page), r"\end{tabular}}"]
                if page
                else []
            ),
            r"\par\smallskip",
            rf"\parbox{{\linewidth}}{{\footnotesize\raggedright {escape(' '.join(notes))}}}",
        ]
        lines += _float("table", wide, body)
    return "\n".join(lines) + "\n"


def _for_a_paper(table: Table) -> Table:
    """Gives methods their published names, and drops a column that only repeats the caption."""
    columns = [[*column] for column in zip(*table.rows, strict=True)]
    kept = []
    for place, name in enumerate(table.header):
        if name == "method":
            columns[place] = [method_name(str(entry)) for entry in columns[place]]
        said = {*columns[place]} == {"ours"} or (name == "users" and len({*columns[place]}) == 1)
        if not (said and 0 < place < table.labels and columns[place][0] not in ROLES):
            kept.append(place)
    fewer = len(columns) - len(kept)
    groups = [(name, span - fewer * (not k)) for k, (name, span) in enumerate(table.groups)]
    rows = [*zip(*(columns[place] for place in kept), strict=True)]
    header = [table.header[place] for place in kept]
    return replace(table, header=header, rows=rows, groups=groups, labels=table.labels - fewer)


def _stacked(text: str, width: int, side: str) -> str:
    """Breaks a long text into lines, or the whole table would have to shrink."""
    lines = textwrap.wrap(
        printable(text), max(width, len(text) // 5), break_long_words=False, break_on_hyphens=False
    )
    if len(lines) < 2:
        return escape(text)
    align, body = "t" if side == "l" else "b", _BREAK.join(map(escape, lines))
    return rf"\begin{{tabular}}[{align}]{{@{{}}{side}@{{}}}}{body}\end{{tabular}}"


def _tabular(table: Table, rows: Sequence[Sequence[str]]) -> list[str]:
    def line(entries: Iterable[str]) -> str:
        return " & ".join(entries) + r" \\"

    head, rules, start = [], "", 1
    for name, span in table.groups:
        heading = _stacked(name, _HEADING * span, "c")
        head.append(rf"\multicolumn{{{span}}}{{c}}{{{heading}}}")
        rules += rf"\cmidrule(lr){{{start}-{start + span - 1}}}" if name else ""
        start += span
    return [
        rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
        r"\toprule",
        *([line(head), rules] if head else []),
        line(_stacked(name, _HEADING, "c") for name in table.header),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]


def figure_float(stem: str, caption: str, wide: bool) -> str:
    """Returns a float at the size that the figure was drawn for, unless the column is narrower."""
    body = [
        _FITTED,
        rf"\includegraphics{{{stem}.pdf}}}}",
        rf"\caption{{{escape(caption)}}}",
        rf"\label{{fig:{stem}}}",
    ]
    return "\n".join(_float("figure", wide, body)) + "\n"


def _float(kind: str, wide: bool, body: Sequence[str]) -> list[str]:
    name = f"{kind}*" if wide else kind
    return [
        rf"\begin{{{name}}}[{'tp' if wide else 'htbp'}]",
        r"\centering",
        *body,
        rf"\end{{{name}}}",
    ]
