"""A cluster of the real router, sockets, workers and links, as threads of one process: it starts in a moment."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain

from kvbaton.cluster.router.driver import RouterDriver
from kvbaton.cluster.worker.meeting import RankLocation
from kvbaton.cluster.worker.neighbours import SharedFiles
from kvbaton.cluster.worker.rank import load_rank
from kvbaton.engine.config import Config
from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.transfer.io.connection import Address
from kvbaton.transfer.links.group import open_rendezvous

HOST = "127.0.0.1"


def load_worker(checkpoint, config, node="a", num_threads=1, files=None, native=True):
    """One worker's ranks, the leader first. With `files`, they and their neighbours share `num_threads` cores."""
    num_ranks = config.num_ranks
    rendezvous = open_rendezvous(HOST, num_ranks) if num_ranks > 1 else None

    def load(rank):
        sharing = files[rank].open(num_threads) if files else None
        placement = Placement("cpu", num_threads, 1.0, vector_paths()[0] if native else None, sharing=sharing)
        return load_rank(checkpoint, config, placement, RankLocation(rank, node, HOST), rendezvous)

    with ThreadPoolExecutor(num_ranks) as pool:
        return list(pool.map(load, range(num_ranks)))


@asynccontextmanager
async def running(checkpoint, nodes, num_threads=1, leaders=None, native=True, **settings):
    """Yields the router's driver and its address. There is a worker on each of `nodes`, which `leaders` collects."""
    defaults = {
        "model": "tiny",
        "local_prefill": "never",
        "cores": "divided",
        "kv": {"block_size": 16, "memory": "1MiB"},
    }
    if "prefill" not in settings:
        defaults["workers"] = len(nodes)
    config = Config.parse(defaults | settings)
    listener = socket.create_server((HOST, 0))
    address = Address(*listener.getsockname(), b"s" * 32)
    opener = partial(open_adapters, table=checkpoint.spec.tensors)
    driver = RouterDriver(config, checkpoint.spec.max_positions, 0, None, opener(config.adapters), opener)
    routing = asyncio.create_task(driver.run(listener, address.secret))

    files = {}
    if config.cores == "shared":
        files = {node: [SharedFiles([], HOST, 5) for _ in range(config.tensor_parallel)] for node in set(nodes)}
    leaders = [] if leaders is None else leaders
    threads = []
    pool_names = [name for name in config.pool_names for _ in range(config.count_range(name).least)]
    for worker_id, (node, name) in enumerate(zip(nodes, pool_names, strict=False)):
        leader, *followers = await asyncio.to_thread(
            load_worker, checkpoint, config.of_pool(name), node, num_threads, files.get(node), native
        )
        leaders.append(leader)
        key_root = leaders[-1 - worker_id].info.fingerprint
        threads.append(threading.Thread(target=leader.serve, args=(worker_id, key_root, address, name), daemon=True))
        threads += [threading.Thread(target=follower.follow, daemon=True) for follower in followers]
    for thread in threads:
        thread.start()
    async with asyncio.timeout(60):
        while not driver.ready:
            await asyncio.sleep(0.01)
        yield driver, address
    for leader in leaders:
        leader.stop()
    for thread in threads:
        thread.join()
    routing.cancel()
    for shared in chain(*files.values()):
        shared.close()
