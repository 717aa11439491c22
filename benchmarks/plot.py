"""Bandwidth and latency by message size, as an SVG."""

import math

import local

SIZES = [8 * 4**power for power in range(11)]
COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73"]
WIDTH, HEIGHT, MARGIN = 380, 260, 55

Curves = dict[str, list[float]]


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def panel(title: str, curves: Curves, left: int) -> str:
    """Both axes are logarithmic."""
    figures = [figure for curve in curves.values() for figure in curve]
    low, high = math.floor(math.log10(min(figures))), math.ceil(math.log10(max(figures)))

    def x(index: int) -> float:
        return WIDTH * index / (len(SIZES) - 1)

    def y(figure: float) -> float:
        return HEIGHT * (high - math.log10(figure)) / (high - low)

    parts = [text(WIDTH / 2, -15, title)]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M0 {y(tick):.0f}h{WIDTH}" stroke="#ddd"/>')
        parts.append(text(-8, y(tick) + 4, f"{tick:g}", "end"))
    parts += [text(x(i), HEIGHT + 20, local.label(SIZES[i])) for i in range(0, len(SIZES), 2)]
    for number, (name, curve) in enumerate(curves.items()):
        colour = COLOURS[number]
        points = " ".join(f"{x(i):.0f},{y(figure):.0f}" for i, figure in enumerate(curve))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts.append(text(8, 18 + 16 * number, name, "start", colour))
    return "\n".join([f'<g transform="translate({left} 40)">', *parts, "</g>"])


def draw(repeats: int) -> str:
    bandwidths: Curves = {"UCX": [], "softhca send": [], "softhca write": [], "softhca read": []}
    latencies: Curves = {"UCX": [], "softhca send": []}
    for size in SIZES:
        for curves, row in (
            (bandwidths, local.bandwidth("send", size)),
            (latencies, local.send_latency(size)),
        ):
            ours, _, peer = row.compare(repeats)
            curves["softhca send"].append(ours)
            curves["UCX"].append(peer)
        for operation in "write", "read":
            figure = local.bandwidth(operation, size).alone(repeats)
            bandwidths[f"softhca {operation}"].append(figure)

    width, height = 2 * (WIDTH + MARGIN) + MARGIN, HEIGHT + 80
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" \
font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{panel("Bandwidth (GB/s)", bandwidths, MARGIN)}
{panel("One-way latency (µs)", latencies, WIDTH + 2 * MARGIN + 10)}
</svg>
"""
