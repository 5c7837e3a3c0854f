"""`python -m bufferry` checks the installation with a round trip."""

import argparse
import sys

import numpy as np

import bufferry


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bufferry", description="Checks bufferry with a round trip.")
    parser.add_argument("--version", action="version", version=f"bufferry {bufferry.__version__}")
    paths = parser.add_mutually_exclusive_group()
    paths.add_argument("--library", action="store_true", help="only print the path of the C library and PJRT plugin")
    paths.add_argument("--include", action="store_true", help="only print the folder of bufferry.h")
    arguments = parser.parse_args()
    if arguments.library or arguments.include:
        print(bufferry.library_path() if arguments.library else bufferry.include_path())
        return 0

    random = np.random.default_rng(0)
    tree = {
        "weights": random.standard_normal((1024, 1024), np.float32),
        "transposed": random.integers(0, 256, (300, 200), np.uint8).T,
        "step": np.array(7),
    }
    try:
        back = bufferry.from_device(bufferry.to_device(tree))
    except bufferry.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if changed := [name for name in tree if not np.array_equal(back[name], tree[name])]:
        print(f"error: {', '.join(changed)} came back changed", file=sys.stderr)
        return 1
    manager, size = bufferry.default_manager(), sum(array.nbytes for array in back.values())
    print(f"verified {len(tree)} arrays, {size} bytes, on {manager.platform}:{manager.ordinal}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
