"""Measure speed, memory and reliability. Each part prints a Markdown table.

python experiments/benchmark.py [PART ...] [--quick]
"""

import argparse
import importlib
import warnings

import jax

import pdajax

# "scaling" runs first, as its child process inherits this one's peak memory.
TIMED = "scaling", "first", "steps", "sweep", "pipeline", "tuning", "adam", "estimators", "gallery", "device"
RACES = "grids", "designs", "priors", "calibration", "proofs", "derivatives", "jobs"
PARTS = *TIMED, *RACES, "status", "bounds", "certificate", "entropy"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--cpu-devices", type=int, help="split the CPU into this many JAX devices")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if options.cpu_devices:
        jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    warnings.simplefilter("ignore", pdajax.ConvergenceWarning)
    print(f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}")
    for part in sorted(options.parts or PARTS, key=PARTS.index):
        print(f"\n## {part}\n", flush=True)
        importlib.import_module(f"benchmarks.{part}").main(options.quick)


if __name__ == "__main__":
    main()
