"""For `test_ray.py`, which runs it where no outside address can be reached: two nodes, one of which is removed."""

from ray.cluster_utils import Cluster
from support import lines

from simmaster import train

if __name__ == "__main__":
    options = {"num_cpus": 1, "object_store_memory": 80 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False})
    doomed = [cluster.add_node(**options)]
    cluster.wait_for_nodes()

    def remove_a_node(run, metrics):
        if doomed and len({line["client"].partition("/")[0] for line in lines("out", "episodes")}) == 2:
            cluster.remove_node(doomed.pop(), allow_graceful=False)
        if metrics["restarts"] and metrics["clients"] == 8 and (metrics["return_mean"] or 0) >= 475:
            run.stop()

    try:
        simulators = {"launcher": "ray", "ray_address": cluster.address, "processes": 2, "timeout_seconds": 30}
        settings = {"simulators": simulators, "run.dir": "out", "run.steps": 1e9}
        train("cartpole.yaml", settings, remove_a_node, progress=True)
    finally:
        cluster.shutdown()
