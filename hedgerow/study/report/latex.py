"""Text and tables for pdfLaTeX. Whatever a name holds, it is printed and never run."""

import re
import unicodedata
from collections.abc import Sequence

from hedgerow.common.text import printable

PREAMBLE = r"""\documentclass{article}
\usepackage[hmargin=0.75in,vmargin=0.9in]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}
\newsavebox{\tablebox}
% The table in file #1, shrunk if it is larger than the page, under the caption #2.
\newcommand{\results}[2]{\par\medskip\begin{minipage}{\linewidth}{\small #2\par}\smallskip\centering
  \sbox{\tablebox}{\input{#1}\unskip}%
  \ifdim\wd\tablebox>\linewidth\sbox{\tablebox}{\resizebox{\linewidth}{!}{\usebox{\tablebox}}}\fi
  \ifdim\dimexpr\ht\tablebox+\dp\tablebox>.8\textheight
    \sbox{\tablebox}{\resizebox*{!}{.8\textheight}{\usebox{\tablebox}}}\fi
  \usebox{\tablebox}\end{minipage}\par\medskip}
% The figure in file #1 at its own size, above the caption #2.
\newcommand{\plot}[2]{\begin{minipage}[t]{.47\linewidth}\vspace{0pt}%
  \includegraphics{#1}\par{\small #2\par}\bigskip\end{minipage}\hspace{.03\linewidth}}
\begin{document}
\raggedright
"""
_SYMBOLS = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # At the start of a row these would be read as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "†": r"$^\dagger$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "\N{EN DASH}": r"\textendash{}",
    "\N{EM DASH}": r"\textemdash{}",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{GREEK SMALL LETTER LAMDA}": r"$\lambda$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau phi chi psi omega"
_SYMBOLS |= {unicodedata.lookup(f"greek small letter {name}"): f"$\\{name}$" for name in _GREEK.split()}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_NUMBER = re.compile(r"((?:≤ )?-?\d+(?:\.\d+)?%?)((?: ± \d+\.\d+)?†?(?: \(.*\))?)")


def escaped(text: str) -> str:
    line = unicodedata.normalize("NFC", printable(" ".join(text.split())))
    return re.sub("-(?=-)", "-{}", "".join(map(_character, line)))


def _character(character: str) -> str:
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    letter, *marks = unicodedata.normalize("NFD", character)
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    # pdfLaTeX would stop at it.
    return f"{{[}}U+{ord(character):04X}]"


def tabular(texts: Sequence[Sequence[str]], bold: Sequence[Sequence[bool]]) -> str:
    """A booktabs table whose first row is the header."""
    kinds, columns = zip(*map(_column, zip(*texts, strict=True), zip(*bold, strict=True)), strict=True)
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    opening = r"\begin{tabular}{" + " ".join(kinds) + "}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _column(texts: Sequence[str], bold: Sequence[bool]) -> tuple[str, list[str]]:
    """Its alignment and its cells. Means and their intervals get a column each, so that the decimal points line up."""

    def styled(text: str, heavy: bool) -> str:
        return rf"\textbf{{{escaped(text)}}}" if heavy else escaped(text)

    numbers = [None, *map(_NUMBER.fullmatch, texts[1:])]
    if not any(number and number[2] for number in numbers):
        numeric = any(numbers) and all(number or not text for number, text in zip(numbers[1:], texts[1:], strict=True))
        return "r" if numeric else "l", list(map(styled, texts, bold))
    return r"r@{\,}l", [
        rf"{styled(number[1], heavy)} & {{\footnotesize {escaped(number[2])}}}"
        if number
        else rf"\multicolumn{{2}}{{c}}{{{styled(text, heavy)}}}"
        for number, text, heavy in zip(numbers, texts, bold, strict=True)
    ]
