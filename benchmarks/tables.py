"""The benchmark's results as Markdown."""

from suites import FASTEST, PER_EPISODE

CASE_COLUMNS = (
    "Case", "Million updates/s", "Fastest peer", "Ratio", "Target", "Verdict",
    "Compiling", "Peak memory", "Bits", "Path",
)  # fmt: skip
COMMAND_COLUMNS = "Process", "Time", "Peak memory", "Target", "Verdict"


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*columns: str) -> str:
    return f"{line(*columns)}\n{line(*['---'] * len(columns))}"


def case_line(row: dict) -> str:
    rates, fastest = row["rates"], row["fastest"]
    return line(
        row["case"],
        figure(rates["ours"] / 1e6),
        f"{fastest}, {figure(rates[fastest] / 1e6)}",
        f"{figure(row['ratio'])}×",
        targets(row),
        verdicts(row),
        f"{row['compile_seconds']:.1f} s",
        memory(row),
        row["precision"],
        row["path"],
    )


def command_line(row: dict) -> str:
    return line(row["case"], f"{row['seconds']:.1f} s", memory(row), targets(row), verdicts(row))


def figure(number: float) -> str:
    return f"{number:,.{(number < 10) + (number < 100)}f}"


def memory(row: dict) -> str:
    return f"{row['peak_bytes'] / 1e6:,.0f} MB"


def targets(row: dict) -> str:
    return "; ".join(_terms(target)[0] for target in row["targets"])


def verdicts(row: dict) -> str:
    return "; ".join(
        ("met" if target["met"] else "MISSED") + _terms(target)[1] for target in row["targets"]
    )


def _terms(target: dict) -> tuple[str, str]:
    """The target in words, and what was found, unless the row's ratio says it."""
    found = target["found"]
    if "most" in target:
        return f"at most {target['most']:g}{target['unit']}", f" ({figure(found)})"
    least, beside = target["least"], target["beside"]
    if beside is None:
        return f"{figure(least / 1e6)} million/s", f" ({figure(found / 1e6)})"
    if beside == PER_EPISODE:
        return f"at most {1 / least:g}× the time per episode", f" ({figure(1 / found)}×)"
    if beside == FASTEST:
        return f"{least:g}×", ""
    return f"{least:g}× {beside}", f" ({figure(found)}×)"
