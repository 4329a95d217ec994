"""Two Ray nodes of one core each. The second is killed once a file named `kill` appears."""

import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    size = {"num_cpus": 1, "object_store_memory": 100_000_000}
    # Ray would otherwise take half a minute to count a silent node as dead.
    checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    cluster = Cluster()
    cluster.add_node(
        gcs_server_port=int(sys.argv[1]), include_dashboard=False, _system_config=checks, **size
    )
    second = cluster.add_node(**size)
    Path("ready").touch()
    while not Path("kill").exists():
        time.sleep(0.05)
    cluster.remove_node(second, allow_graceful=False)
    time.sleep(3600)
