"""Runs a benchmark's cases, each in a fresh process, and prints a line for each."""

from __future__ import annotations

import argparse
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from benchmarks.reference import MissingError

#: Whether the target was met, and the figures.
Outcome = tuple[bool, str]


def _run(case: Callable[[], Outcome], threads: int) -> tuple[str, str]:
    torch.set_num_threads(threads)
    try:
        met, text = case()
    except MissingError as missing:
        return "skipped", str(missing)
    except Exception:  # one broken case must not cost the others their results
        return "MISSED", traceback.format_exc()
    return "met" if met else "MISSED", text


def main(cases: Mapping[str, Callable[[], Outcome]]) -> int:
    """Run the cases that the command line names. Returns 1 if a target is missed."""
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    parser.add_argument("--threads", type=int, default=1, help="threads for each case")
    args = parser.parse_args()
    names = [name for name in cases if any(word in name for word in args.words or [""])]
    missed = False
    with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:
        futures = {pool.submit(_run, cases[name], args.threads): name for name in names}
        for future in as_completed(futures):
            status, text = future.result()
            missed |= status == "MISSED"
            print(f"{status:8}{futures[future]:44}{text}", flush=True)
    return int(missed)
