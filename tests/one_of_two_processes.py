"""What each process runs in test_devices.py. It sees only its own rows, and only the loopback."""

import sys

import jax
import numpy as np

import jaxcode as jc

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

rows = jc.shard(np.load(f"rows{rank}.npy"))
assert not rows.X.is_fully_addressable
for method in (jc.PCA(4), jc.NMF(4), jc.SparseCoding(4)):
    fit = jc.fit(method, rows, key=jax.random.key(0))
    assert fit.converged
    jc.save(f"{type(method).__name__}{rank}.npz", fit.model)
    np.save(f"{type(method).__name__}{rank}.npy", rows.own(fit.model.encode(rows)))
