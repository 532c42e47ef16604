"""One of the two processes of `test_devices.py`: it solves, saves, loads, resumes and saves again."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import pdajax

if __name__ == "__main__":
    address, path, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sys.path.append(str(Path(__file__).parent.parent / "experiments"))
    from support import PROBLEM, short_run, start

    sharding = NamedSharding(jax.make_mesh((2,), ("i",)), PartitionSpec("i"))
    solution = short_run(particles=jax.device_put(np.asarray(start(count=64)), sharding))
    assert not solution.particles.is_fully_addressable
    pdajax.save(path, solution)
    state = pdajax.load(path, like=solution).state
    pdajax.save(path, pdajax.resume(PROBLEM, pdajax.PDA(), state, num_steps=5))
