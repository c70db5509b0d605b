"""This module runs batches of jobs, either in processes on this machine or on Ray."""

import os
import select
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Annotated

from robotstack.core.config import Between
from robotstack.core.environment import no_telemetry
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.core.plugins import load_plugins, plugin_environment
from robotstack.core.process import Child
from robotstack.runtime.pool import MAX_WORKERS, core_count
from robotstack.studies.config import Resources
from robotstack.studies.worker import JobBatch

ATTEMPTS = 3
"""A batch whose process dies is tried so often. A job that raises an error is not tried again."""
LOCAL = "local"
Workers = Annotated[int, Between(1, MAX_WORKERS)]


def _allocate(wanted: Resources, cores: int, devices: int) -> tuple[int, float]:
    """Return the cores and GPUs of each job, on a machine that has so many."""
    gpus = min(devices, 1) if wanted.gpus is None else wanted.gpus
    if gpus and not devices:
        raise RobotstackError("Each job is to have a GPU, and none was found. Give --gpus 0.")
    return wanted.cpus or (max(1, int(cores * gpus / devices)) if gpus else 1), gpus


def _cluster_share(wanted: Resources, nodes: list[dict[str, float]], may_grow: bool) -> tuple[int, float]:
    """Allocate on a cluster, which may start nodes only once waiting jobs ask for them."""
    best = max(nodes, key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)))
    if may_grow and not best.get("GPU"):
        if wanted.gpus:
            notify("No node has a GPU yet. The jobs that need one wait until the cluster starts such a node.")
            return wanted.cpus or 1, wanted.gpus
        if wanted.gpus is None:
            notify(
                "No node has a GPU, so jobs use CPUs. If the cluster starts GPUs on demand, give --gpus 1."
            )
    cpus, gpus = _allocate(wanted, int(best.get("CPU", 0)), int(best.get("GPU", 0)))
    if cpus > max(node.get("CPU", 0) for node in nodes):
        if not may_grow:
            raise RobotstackError(f"No node has the {cpus} cores that a job is to have. Lower --cpus.")
        notify(f"No node has {cpus} cores yet. Jobs wait for one. If none will come, lower --cpus.")
    return cpus, gpus


def _threads(cpus: int) -> dict[str, str]:
    """Return the variables that fix a job's threads wherever it runs, since rounding depends on them."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(names, str(cpus)) | {"LP_NUM_THREADS": "0"}  # Mesa renders in the caller's thread


class LocalRunner:
    """This runner keeps a process for each slot, so torch is imported once."""

    def __init__(self, resources: Resources, workers: int | None) -> None:
        self._devices = _devices() if resources.gpus != 0 else []
        self.cpus, self.gpus = _allocate(resources, core_count(), len(self._devices))
        self.workers = workers or max(1, core_count() // self.cpus)
        if self.gpus and not workers:
            self.workers = min(self.workers, len(self._devices) * int(1 / self.gpus))
        self._children: dict[int, Child] = {}
        self._free: SimpleQueue[int] = SimpleQueue()
        for slot in range(self.workers):
            self._free.put(slot)
        self._threads, self._closed = ThreadPoolExecutor(self.workers), False

    def submit(self, batch: JobBatch) -> Future[None]:
        return self._threads.submit(self._run, batch)

    def close(self) -> None:
        """Stop whatever is running. The next runner continues it."""
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children.values()):
            child.process.kill()
        self._threads.shutdown()
        for child in self._children.values():
            child.close()

    def _run(self, batch: JobBatch) -> None:
        slot = self._free.get()
        gpu = {"CUDA_VISIBLE_DEVICES": self._devices[slot % len(self._devices)]} if self.gpus else {}
        try:
            for attempt in range(1, ATTEMPTS + 1):
                if slot not in self._children:
                    self._children[slot] = Child("job's", _serve, env=_threads(self.cpus) | gpu)
                try:
                    self._children[slot].send(batch)
                    return self._children[slot].receive()
                except RobotstackError:
                    self._children.pop(slot).close()
                    if attempt == ATTEMPTS or self._closed:
                        raise
        finally:
            self._free.put(slot)


def _devices() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # not with too old a driver
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _serve(parent: Connection) -> None:
    def end_with_parent() -> None:
        hang_up = select.poll()
        hang_up.register(parent, select.POLLHUP)
        hang_up.poll()
        os._exit(1)  # or a job would go on for hours, and hold its lock against the next runner

    threading.Thread(target=end_with_parent, daemon=True).start()
    while True:
        parent.send(parent.recv()())


class RayRunner:
    def __init__(self, resources: Resources, address: str, workers: int | None) -> None:
        require_extra("ray", "cluster")
        if address == "auto":  # Ray would do this itself, and for `local` start without our safeguards
            address = os.environ.get("RAY_ADDRESS") or address
        if workers and address != LOCAL:
            raise RobotstackError(
                "--workers is for this machine. A cluster runs as many jobs as it has room for."
            )
        if address == LOCAL:
            start_local_ray(workers * (resources.cpus or 1) if workers else core_count())
        else:
            _join_cluster(address)
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            self.cpus, self.gpus = _cluster_share(resources, nodes, may_grow=address != LOCAL)
        except RobotstackError:
            ray.shutdown()
            raise
        # A process that has used a GPU keeps its memory, so it ends with its batch.
        self._task = ray.remote(max_calls=1 if self.gpus else 0)(_on_ray)

    def submit(self, batch: JobBatch) -> Future[None]:
        options = {"num_cpus": batch.cpus, "num_gpus": batch.gpus, "max_retries": ATTEMPTS - 1}
        task = self._task.options(name=batch.jobs[0].kind, **options)
        return task.remote(batch, _threads(batch.cpus) | plugin_environment()).future()

    def close(self) -> None:
        import ray

        ray.shutdown()


Runner = LocalRunner | RayRunner


@no_telemetry()
def start_local_ray(cores: int) -> None:
    """Start Ray on this machine alone: it listens on loopback, and asks no other host anything."""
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


@no_telemetry()
def _join_cluster(address: str) -> None:
    import ray

    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise RobotstackError(f"Cannot join Ray at {address} ({error}). Check `ray status`.") from error


def _on_ray(batch: JobBatch, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # before the first batch, or a plug-in, imports torch
    with no_telemetry():  # a cluster's workers do not inherit this process's variables
        load_plugins()
        batch()
