"""How the ratios of time and memory move at ten times the batch, length, vocabulary or users."""

import argparse

from measure import environment
from methods import BASELINE, FASTDP
from ragged_workloads import SCALED_USERS
from step import measure
from workloads import SCALED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    print(", ".join(f"{key} {value}" for key, value in environment(options.device).items()))
    print(f"{'workload':<22} {'ms':>9} {'time':>6} {'memory':>7}")
    for name in (*SCALED, "users", *SCALED_USERS):
        rows = {
            row["method"]: row for row in measure(name, options.device, [], options.repeats, True)
        }
        plain, private = rows[BASELINE], rows[FASTDP]
        ratios = f"{private['time_ratio']:>6.2f} {private['memory_ratio']:>7.2f}"
        print(f"{name:<22} {plain['seconds'] * 1e3:>9.1f} {ratios}", flush=True)


if __name__ == "__main__":
    main()
