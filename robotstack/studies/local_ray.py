"""Starts Ray on this machine alone: it listens on loopback, and asks no other host anything."""

import os

from robotstack.core.environment import no_telemetry


@no_telemetry()
def start_local_ray(cores: int) -> None:
    # On any system, this keeps Ray on loopback, and stops its search for an outside address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # read from that variable at import, which may have been earlier
    # Even with no dashboard, Ray starts its API server for the sake of the usage-statistics module. Opted out
    # or not, that module asks the cloud providers' metadata addresses where it runs. No setting turns it off.
    start_api_server = node.Node.start_api_server
    node.Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]
    try:
        # Where Ray finds a TPU, it asks Google's metadata address for the model. A count stops the search.
        ray.init("local", num_cpus=cores, resources={"TPU": 0}, include_dashboard=False)
    finally:
        node.Node.start_api_server = start_api_server  # type: ignore[method-assign]
