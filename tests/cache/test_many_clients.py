"""Eight client processes under eviction, while the server is killed and restarted."""

import multiprocessing
import random
import sys
import warnings

import pytest
from PIL import Image

from mmproc.errors import UuidMissError
from tests.cache.chats import chat, fingerprint, image
from tests.support.media import photo
from tests.support.waiting import wait_until

CLIENTS = 8
BOUND = 16_000_000
LARGEST_ITEM = 1_000_000
OPTIONS = {"mm_processor_kwargs": {"max_pixels": LARGEST_ITEM // 3}, "num_threads": 1}


def work(number, processor, paths, expected, served, stop):
    """Ask by uuid first, as a chat client does, and count the answers that can only be the server's."""
    warnings.simplefilter("ignore", RuntimeWarning)
    generator = random.Random(number)
    while not stop.value:
        index = generator.randrange(len(paths))
        try:
            inputs = processor(chat(image(uuid=str(index))))
            served[number] += 1
        except UuidMissError:
            inputs = processor(chat(image(paths[index], uuid=str(index))))
        assert fingerprint(inputs) == expected[index]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:no cache server answered")
@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
def test_every_result_is_right_and_memory_stays_near_the_bound(load, serve, folder, disk):
    paths = [folder / f"{seed}.jpg" for seed in range(48)]  # nearly three times the bound
    for seed, path in enumerate(paths):
        Image.fromarray(photo(500 + 7 * seed, 480, seed)).save(path)
    uncached = load(False, **OPTIONS)
    expected = [fingerprint(uncached(chat(image(path)))) for path in paths]
    server = serve("--max-size", BOUND, *["--dir", folder / "disk", "--max-disk-size", 2 * BOUND] * disk)
    processor = load(server.endpoint, **OPTIONS)
    processor(chat(image(paths[0])))  # the children inherit a live connection
    allowed = server.resident_bytes() + 1.1 * BOUND + 2 * CLIENTS * LARGEST_ITEM  # a message each way

    context = multiprocessing.get_context("fork")
    served, stop = context.RawArray("q", CLIENTS), context.RawValue("b", False)
    clients = [
        context.Process(target=work, args=[number, processor, paths, expected, served, stop], daemon=True)
        for number in range(CLIENTS)
    ]
    for client in clients:
        client.start()

    def all_served_under_eviction(before):
        assert [client.exitcode for client in clients] == [None] * CLIENTS
        stats = server.stats()
        assert stats["bytes"] <= BOUND and stats.get("disk_bytes", 0) <= 2 * BOUND
        assert sys.platform != "linux" or server.resident_bytes() < allowed
        return stats["evictions"] > 100 and all(
            now > then + 3 for now, then in zip(served, before, strict=True)
        )

    try:
        for life in range(3):
            if life:
                server.kill()
                server.start()
            wait_until(lambda before=list(served): all_served_under_eviction(before))
            assert server.stats().get("disk_corrupt", 0) == 0
    finally:
        stop.value = True
        for client in clients:
            client.join()
    assert [client.exitcode for client in clients] == [0] * CLIENTS
