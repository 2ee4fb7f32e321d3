"""Formats the rows of step.py. It does not import torch, so that the GPU report can use it."""

from typing import Any

# Key, heading, factor and decimals.
_COLUMNS = (
    ("seconds", "ms", 1e3, 3),
    ("time_ratio", "ratio", 1, 2),
    ("host_seconds", "host ms", 1e3, 3),
    ("device_seconds", "device ms", 1e3, 3),
    ("peak_bytes", "peak MiB", 2**-20, 2),
    ("memory_ratio", "ratio", 1, 2),
)


def lines(rows: list[dict[str, Any]]) -> list[str]:
    """A heading and a line for each row, without the columns that no row has."""
    columns = [column for column in _COLUMNS if any(column[0] in row for row in rows)]
    table = [f"{'workload':<18} {'method':<12}" + "".join(f" {c[1]:>9}" for c in columns)]
    for row in rows:
        line = f"{row['workload']:<18} {row['method']:<12}"
        for key, _, factor, decimals in columns:
            line += f" {row[key] * factor:>9.{decimals}f}" if key in row else f" {'-':>9}"
        if "error" in row:
            line += f"  error {row['error']:.0e}"
        if "bf16_error" in row:
            line += f", bf16 {row['bf16_error']:.1e} of {row['bf16_tolerance']:.1e}"
        table.append(line)
    return table
