"""Run a Ray head without processors and two workers, until standard input ends: FOLDER DASHBOARD_PORT.

Ray's class for tests starts them, since `ray start` takes no worker while address discovery is off.
"""

import os
import sys
from pathlib import Path


def move_to(folder):
    """Give the next node its own home, working folder and temporary folder."""
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or else Ray asks for cloud metadata
    os.chdir(folder)
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(folder)))


def main(folder, port):
    move_to(folder / "head")
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    cluster = Cluster()
    try:
        # By default, a node's death takes 15 seconds to be noticed.
        quick = {"health_check_period_ms": 500}
        cluster.add_node(num_cpus=0, _system_config=quick, **node, **dashboard)
        for name in ("first", "second"):
            move_to(folder / name)
            cluster.add_node(num_cpus=3, memory=2**30, **node)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
