"""A job whose processes are threads, and whose store is a dict."""

import concurrent.futures

from surefit.protocol.job import Member


class MemoryStore(dict):
    set = dict.__setitem__

    def delete(self, key):
        self.pop(key, None)


def members(*per_node):
    places = [(node, local_rank) for node, count in enumerate(per_node) for local_rank in range(count)]
    return [
        Member("torch", rank, len(places), local_rank, node, len(per_node), "127.0.0.1", 0, "attempt", 0, True)
        for rank, (node, local_rank) in enumerate(places)
    ]


def in_each(processes, work):
    """What `work` returns or raises in each."""
    pool = concurrent.futures.ThreadPoolExecutor(len(processes))
    futures = [pool.submit(work, process) for process in processes]
    pool.shutdown(wait=False)
    return [future.exception(60) or future.result() for future in futures]
