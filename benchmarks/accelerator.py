"""Every method on a GPU or a TPU, beside plain JAX there and the peers on the host's CPU."""

import functools

from accelerator_jobs import JOB_FACTORIES, make_counts, make_key
from harness import clock, duration, header, main, row, steps_to_reach, times
from speed import ON_CPU, at_its_best, machine

import jaxcode as jc

# Scores within this relative distance count as equal quality.
SCORE_TOLERANCE = 1e-4
REPEAT_SECONDS = 0.25


def time_warm(call):
    """The result of a compiled call, and its best time in `REPEAT_SECONDS`."""
    result, _, seconds = times(call, REPEAT_SECONDS)
    return result, seconds


class Contender:
    """A call that takes a step count, with its score and warm time at `max_steps`."""

    def __init__(self, call, score, max_steps, result, seconds):
        self.call = call
        self.max_steps = max_steps
        self.seconds = seconds
        self.score = float(score(result))
        self.score_at = functools.cache(lambda steps: float(score(call(steps))))

    def time_to_reach(self, target):
        """The warm seconds of the fewest steps that give a score of at most `target`."""
        if self.max_steps == 1:
            return self.seconds
        target *= 1 + SCORE_TOLERANCE
        steps = steps_to_reach(lambda steps: self.score_at(steps) <= target, self.max_steps)
        return self.seconds if steps == self.max_steps else time_warm(lambda: self.call(steps))[1]


def compare(ours, theirs):
    """The cells for both times to the worse of the two final scores, and the ratio of those."""
    target = max(ours.score, theirs.score)
    our_seconds = ours.time_to_reach(target)
    their_seconds = theirs.time_to_reach(target)
    both = f"{duration(our_seconds)} / {duration(their_seconds)}"
    return f"**{their_seconds / our_seconds:.3g}x** ({both})", f"{ours.score / theirs.score:.4f}"


def measure_job(job):
    first_seconds = clock(lambda: job.run(None))[1]
    result, seconds = time_warm(lambda: job.run(None))
    steps = getattr(result, "n_steps", 1)
    ours = Contender(job.run, lambda result: job.score(job.convert(result)), steps, result, seconds)

    run_baseline = functools.partial(job.baseline, job.baseline_steps)
    clock(run_baseline)
    baseline = Contender(job.baseline, job.score, job.baseline_steps, *time_warm(run_baseline))
    peer_cells = "", "", ""
    if job.peer is not None:
        peer = Contender(None, job.score, 1, *at_its_best(job.peer))
        peer_cells = job.peer_name, *compare(ours, peer)
    row(
        job.title, duration(first_seconds), duration(seconds), *compare(ours, baseline), *peer_cells
    )


def measure_methods():
    columns = "First call", "Warm", "Against plain JAX", "Loss ratio"
    header("Job", *columns, "CPU peer", "Against it", "Loss ratio")
    for make_job in JOB_FACTORIES:
        measure_job(make_job())


def measure_restarts(k=20, restart_count=50):
    X = make_counts(make_key(), 5000, 2000, k, 1.0).block_until_ready()
    header(f"`NMF`, 5,000 x 2,000, k = {k}", "First call", "Warm", "Against one")
    warm_seconds = []
    for restarts in (1, restart_count):
        fit = functools.partial(jc.fit, jc.NMF(k), X, key=make_key(), restarts=restarts)
        first_seconds = clock(fit)[1]
        warm_seconds.append(time_warm(fit)[1])
        ratio = f"{warm_seconds[-1] / warm_seconds[0]:.3g}x"
        row(f"`{restarts=}`", duration(first_seconds), duration(warm_seconds[-1]), ratio)


if __name__ == "__main__" and not ON_CPU:
    main(machine, methods=measure_methods, restarts=measure_restarts)
