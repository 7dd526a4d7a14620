"""Timing and tables that all benchmarks share."""

import argparse
import time
import warnings

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxcode as jc

# Two solvers at one optimum differ by about this much, through rounding and stopping.
SAME = 1e-5


def clock(call):
    """The result of one call, and its seconds."""
    time.sleep(0.15)  # lets the last contender's BLAS threads stop spinning
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def times(call, budget=0.4):
    """A call's result, its first time, and its best after repeating it for `budget` seconds."""
    result, first = clock(call)
    best, end = first, time.perf_counter() + (budget if first < 4 * budget else 0)
    while (began := time.perf_counter()) < end:
        found = call()
        found.block_until_ready() if isinstance(found, jax.Array) else jax.block_until_ready(found)
        best = min(best, time.perf_counter() - began)
    return result, first, best


def race(calls, rounds=5, budget=2.0):
    """Run the named calls in turn. Returns each one's result, first time and best time."""
    first = {name: clock(call) for name, call in calls.items()}
    times = {name: [seconds] for name, (_, seconds) in first.items()}
    for _ in range(rounds):
        for name, call in calls.items():
            if name.startswith("jaxcode") or sum(times[name][1:]) < budget:
                # Short calls repeat without a pause, since the first wakes the threads.
                times[name].append(clock(call)[1])
                while times[name][-1] < 0.02 and len(times[name]) % 10:
                    began = time.perf_counter()
                    jax.block_until_ready(call())
                    times[name].append(time.perf_counter() - began)
    return {name: (*first[name], min(times[name])) for name in calls}


def steps_to_reach(is_reached, most):
    """To within a tenth, the fewest steps for which `is_reached`, as `most` are."""
    low, high = 0, 1
    while high < most and not is_reached(high):
        low, high = high, min(3 * high, most)
    while high - low > max(1, high // 10):
        middle = (low + high) // 2
        low, high = (low, middle) if is_reached(middle) else (middle, high)
    return high


def time_to_reach(target, score, fit):
    """The warm seconds and steps that `fit(max_steps)` needs for `score(model) <= target`."""
    whole = fit(None)
    if score(whole.model) > target:
        return np.inf, whole.n_steps
    steps = steps_to_reach(lambda steps: score(fit(steps).model) <= target, whole.n_steps)
    return times(lambda: fit(steps))[2], steps


def one_blas_thread(call, *arguments):
    with threadpool_limits(1, "blas"):
        return call(*arguments)


def duration(seconds):
    if not np.isfinite(seconds):
        return "not reached"
    if seconds < 1e-3:
        return f"{1e6 * seconds:.3g} µs"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def versus(theirs, ours):
    return f"{duration(theirs)} ({theirs / ours:.3g}x)"


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(*sections, **named):
    """Run the sections named on the command line, or all."""
    known = {section.__name__: section for section in sections} | named
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=", ".join(known))
    chosen = parser.parse_args().sections or known
    warnings.simplefilter("ignore", jc.ConvergenceWarning)
    warnings.filterwarnings("ignore", module="sklearn")
    for name in chosen:
        known[name]()
