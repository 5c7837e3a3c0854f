#!/usr/bin/env python3
"""Runs `measure` and real XLA in turns, and prints bufferry's time as a share of XLA's.

XLA comes from the tensorflow-cpu wheel. The first run installs that under the temporary folder and
compiles xla.cc against it, which needs x86-64 Linux, pip and g++.
"""
import argparse
import hashlib
import html
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WHEEL = "tensorflow-cpu==2.22.0"
CACHE = Path(tempfile.gettempdir()) / "bufferry-xla-peer"


def build_peer():
    CACHE.mkdir(mode=0o700, exist_ok=True)
    if CACHE.stat().st_uid != os.getuid():
        sys.exit(f"{CACHE} belongs to another user; set TMPDIR")
    if not (CACHE / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([*pip, "--target", CACHE / "site", WHEEL], check=True, stdout=sys.stderr)
        (CACHE / "installed").touch()
    source, wheel = HERE / "xla.cc", CACHE / "site/tensorflow"
    program = CACHE / hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    if not program.exists():
        print(f"compiling {source.name}", file=sys.stderr)
        headers = ["", "external/farmhash_archive/src", "external/highwayhash", "external/llvm-project/llvm/include"]
        subprocess.run([
            "g++", "-std=c++17", "-O2", "-DNDEBUG", "-w", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64",
            *(f"-I{wheel / 'include' / folder}" for folder in headers), source, "-o", program, "-pthread",
            f"-L{wheel}", "-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2",
            f"-Wl,-rpath,{wheel}", "-Wl,--allow-shlib-undefined",
        ], check=True)
    return program


def medians(command):
    quiet = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0"}
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=quiet).stdout
    return {(row["case"], row["variant"]): row["median_s"] for row in map(json.loads, output.splitlines())}


def best_of_xla(rows):
    """On two threads XLA gets the better of its own plan and a split by hand."""
    for case, variant in list(rows):
        if variant == "plan_split_2t":
            rows[case, "plan_2t"] = min(rows[case, "plan_2t"], rows.pop((case, variant)))
    return rows


def compare(group, rounds, measure, peer):
    command = [measure, "--backend", "host", "--json", group]
    turns = [(medians(command), best_of_xla(medians([peer, group]))) for _ in range(rounds)]
    print(f"{'':40}{'':24}{'bufferry µs':>13}{'XLA µs':>13}{'share':>8}")
    shares = []
    for row in turns[0][1]:
        ours, theirs = (statistics.median(turn[side][row] for turn in turns) * 1e6 for side in (0, 1))
        shares.append(statistics.median(turn[0][row] / turn[1][row] for turn in turns))
        print(f"{row[0]:40}{row[1]:24}{ours:13.2f}{theirs:13.2f}{shares[-1]:8.2f}")
    print(f"{group}: {statistics.geometric_mean(shares):.2f} of XLA's time (geometric mean)\n")
    return [(f"{case}, {variant}", share) for (case, variant), share in zip(turns[0][1], shares)]


def chart(rows):
    """An SVG with a bar for each row, beside a line at XLA's time."""
    left, scale, pitch, top = 400, 380, 16, 34
    width, height = left + scale * max(1, *(share for _, share in rows)) + 60, top + pitch * len(rows) + 10
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" '
             'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>',
             f'<text x="{left}" y="22" font-weight="bold">bufferry\'s time as a share of XLA\'s (shorter is faster)</text>',
             f'<path d="M{left + scale} {top - 6}V{height - 6}" stroke="#999"/>',
             f'<text x="{left + scale}" y="22" text-anchor="middle" fill="#666">XLA</text>']
    for position, (label, share) in enumerate(rows):
        y, length = top + pitch * position, scale * share
        parts.append(f'<text x="{left - 8}" y="{y + 10}" text-anchor="end">{html.escape(label)}</text>'
                     f'<rect x="{left}" y="{y}" width="{length:.0f}" height="12" fill="#2f6fb0"/>'
                     f'<text x="{left + length + 5:.0f}" y="{y + 10}">{share:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=["transfer", "transpose", "int4"])
    parser.add_argument("--measure", required=True, metavar="FILE", help="`cargo xtask peers xla` builds and names it")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side (default 3)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the shares as an SVG")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        peer = build_peer()
        rows = [row for group in arguments.groups for row in compare(group, arguments.rounds, arguments.measure, peer)]
        if arguments.chart:
            arguments.chart.write_text(chart(rows), encoding="utf-8")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")


if __name__ == "__main__":
    main()
