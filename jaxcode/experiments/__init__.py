"""What the `jaxcode` command runs: the demo, and one module for each paper."""

PAPERS = {
    "sparse-coding": "jaxcode.experiments.sparse_coding",
    "convex-conic": "jaxcode.experiments.convex_conic",
    "ica": "jaxcode.experiments.ica",
    "lococode": "jaxcode.experiments.lococode",
    "nonlinear-ica": "jaxcode.experiments.nonlinear_ica",
}
"""The modules behind `jaxcode reproduce`. Each has `DATA_SETS`, and `run(out, *, quick)`."""


class CommandError(Exception):
    """A fault that the user can mend, shown as one line without a traceback."""
