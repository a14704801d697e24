"""Sections as Markdown and as JUnit XML."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape
from xml.etree import ElementTree

from feint.report.section import Section

_MARKS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️", "measured": "📏"}


def _plain(text: str) -> str:
    """Escape text, so that nothing in it is read as Markdown, a link or a mention."""
    escaped = re.sub(
        r"[\\`*_\[\]<>|&~$#!]|(?<=\w):(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split())
    )
    return escaped.replace("@", "@\u200b")  # or GitHub would notify whoever has that name


def _table(rows: Sequence[Iterable[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_plain, row))} |" for row in rows]
    return [lines[0], "|" + "---|" * len(list(rows[0])), *lines[1:], ""]


def _code(text: str) -> list[str]:
    """A block whose fence is longer than any run of backticks in it, so that none ends it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence, text, fence, ""]


def markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        lines += [f"## {_MARKS[section.tone]} {_plain(section.title)}", ""]
        lines += [f"**{_plain(section.verdict)}** {_plain(section.context)}".strip(), ""]
        if section.figures:
            lines += _table([("Measure", "Value", "Detail"), *section.figures])
        lines += [f"**Next:** {_plain(section.advice)}", ""] * bool(section.advice)
        for purpose, command in section.commands:
            lines += [_plain(purpose), "", *_code(command)]
        details = _table(section.table) if section.table else []
        facts = [*section.lines, *[("Date", section.date)] * bool(section.date)]
        details += [*(f"- **{_plain(name)}:** {_plain(text)}" for name, text in facts), ""]
        if section.fold:
            opening = f"<details><summary>{escape(section.fold)}</summary>"
            details = [opening, "", *details, "</details>", ""]
        lines += details
    return "\n".join(lines)


def _questions(section: Section) -> list[Section]:
    """The rows of its table that have verdicts of their own."""
    rows = zip(section.table[1:], section.row_tones, strict=False)
    return [Section(f"{row[0]} ({row[-1]})", tone, " ".join(row[1:-1])) for row, tone in rows]


def junit(title: str, sections: Sequence[Section]) -> str:
    """A test case for each section: a failure if it fails, and an error if it is inconclusive."""

    def legal(text: str) -> str:
        return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)

    sections = [part for section in sections for part in (section, *_questions(section))]
    tones = [section.tone for section in sections]
    failures, errors = str(tones.count("fail")), str(tones.count("inconclusive"))
    counts = {"tests": str(len(tones)), "failures": failures, "errors": errors}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
    for section in sections:
        case = ElementTree.SubElement(suite, "testcase", classname=title, name=legal(section.title))
        if tag := {"fail": "failure", "inconclusive": "error"}.get(section.tone):
            ElementTree.SubElement(
                case, tag, message=legal(f"{section.verdict} {section.context}".strip())
            )
        rows = (*section.figures, *section.lines, *section.table)
        ElementTree.SubElement(case, "system-out").text = legal("\n".join(map(": ".join, rows)))
    return ElementTree.tostring(root, "unicode", xml_declaration=False) + "\n"
