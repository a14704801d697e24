"""Small plots of percentages, as SVG. A page may hold a dozen, which Matplotlib is slow to draw."""

from __future__ import annotations

from html import escape

from feint.report.section import Plot

_WIDTH, _HEIGHT = 304, 172
#: The edges of the plotted area.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 284, 18, 134


def _text(x: float, y: float, words: str, anchor: str = "middle", fill: str = "#5a6575") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{fill}">{escape(words)}</text>'


def small_plot(plot: Plot) -> str:
    """The plot's lines from 0 to 100%, over its `ticks`, with each value written by its point."""

    def across(at: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * at / (len(plot.ticks) - 1)

    def down(percent: float) -> float:
        return _BOTTOM + (_TOP - _BOTTOM) * percent / 100

    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, plot.x_label)]
    parts += [_text(across(at), _BOTTOM + 16, tick) for at, tick in enumerate(plot.ticks)]
    for level in (0, 50, 100):
        parts.append(f'<path d="M{_LEFT} {down(level):.1f}H{_RIGHT}" stroke="#dde1e7"/>')
        parts.append(_text(_LEFT - 13, down(level) + 4, f"{level}%", "end"))
    for xs, ys in plot.lines.values():
        points = [(across(x), down(y)) for x, y in zip(xs, ys, strict=True)]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="#1f5fa8" stroke-width="2"/>')
        for (x, y), value in zip(points, ys, strict=True):
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="#1f5fa8"/>')
            parts.append(_text(x, y - 7, f"{value:.0f}", fill="#1b2330"))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="11"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>'
