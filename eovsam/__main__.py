"""Entry point of the `eovsam` executable."""

import gc
import sys


def main() -> None:
    """Run the command-line interface with fewer garbage collection passes."""
    # Imports allocate millions of long-lived objects. Scanning them for reference cycles, during
    # the imports and again at exit, would take a quarter of a short run's time.
    gc.set_threshold(200_000)
    from eovsam.cli.main import app

    try:
        app(prog_name="eovsam")
    finally:
        # Triton's nanobind types must be collected at exit, or each is reported as a leak.
        if "triton" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    main()
