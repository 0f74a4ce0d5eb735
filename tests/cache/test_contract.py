"""What the in-process cache and the server both promise."""

import multiprocessing
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmproc.cache import CacheClient, MemoryCache, open_cache, seal
from mmproc.errors import OptionError
from tests.cache.servers import assert_unchangeable, held, pixels, record

BOUND = 100_000  # three of `pixels(seed)`


@pytest.fixture
def cache(new_cache):
    return new_cache(BOUND)


def test_arrays_of_any_shape_and_layout_come_back_equal(cache):
    block = pixels(0, 6000).reshape(2, 10, 100, 3)
    items = {
        "frames": block,
        "strided": block[:, ::2, ::-1],
        "fortran": np.asfortranarray(block),
        "sealed transposed": seal(block.copy()).T,
        "empty": block[:0],
        "scalar": np.array(7, np.uint8),
        "é": record("{}"),
    }
    cache.put(items)
    *found, missing, again = cache.get([*items, "missing", "frames"])
    for got, expected in zip([*found, again], [*items.values(), block], strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert missing is None
    assert cache.get([]) == []
    cache.put({"é": record("[1]")})
    assert cache.get(["é"])[0].tobytes() == b"[1]"
    with pytest.raises(OptionError, match="uint8 arrays, got float64"):
        cache.put({"a": np.zeros(3)})


def test_an_entry_cannot_be_changed_from_outside(cache):
    plain, disguised, sealed = pixels(0), pixels(1), seal(pixels(2))
    view = disguised.view()
    view.setflags(write=False)
    cache.put({"0": plain, "1": view, "2": sealed})
    plain[:] = disguised[:] = 0
    sealed.shape = (-1,)
    for array in [sealed, *cache.get(["0", "1", "2"])]:
        assert_unchangeable(array)
        array.shape = (-1,)
    for seed, array in enumerate(cache.get(["0", "1", "2"])):
        np.testing.assert_array_equal(array, pixels(seed), strict=True)


def test_eviction_is_by_bytes_and_a_read_refreshes(cache):
    cache.put({key: pixels(0) for key in "abc"})
    kept = cache.get(["b", "a"])[0]
    cache.put({"d": pixels(1)})
    assert held(cache, "cbad") == ["b", "a", "d"]
    cache.put({"large": pixels(2, 60_000)})
    assert held(cache, [*"abcd", "large"]) == ["d", "large"]
    np.testing.assert_array_equal(kept, pixels(0))  # a result outlives its entry

    cache.put({"oversized": pixels(3, 2 * BOUND), "small": record("x")})
    assert held(cache, ["d", "large", "oversized", "small"]) == ["d", "large", "small"]
    cache.put({"small": pixels(3, 2 * BOUND)})
    assert held(cache, ["d", "large", "small"]) == ["d", "large"]

    empty = [str(number) for number in range(5000)]  # more keys than one message holds
    cache.put(dict.fromkeys(empty, record("")))
    assert 0 < len(found := held(cache, empty)) < 1000
    assert found == empty[-len(found) :]


def churn(cache, seed, rounds=100):
    """Read and write under eviction. Returns the number of hits, all of which were right."""
    generator, hits = random.Random(seed), 0
    for _ in range(rounds):
        number = generator.randrange(8)
        expected = pixels(number, 20_000)
        if (found := cache.get([str(number)])[0]) is None:
            cache.put({str(number): expected})
        else:
            np.testing.assert_array_equal(found, expected)
            hits += 1
    return hits


def test_threads_share_a_cache(cache):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda seed: churn(cache, seed), range(8))) > 0


def use_in_child(cache):
    churn(cache, 9, 20)
    eventually_hit = (cache.put({"child": record("x")}) or held(cache, ["child"]) for _ in range(1000))
    assert any(eventually_hit)  # the parent's thread may evict it


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_in_the_middle_of_a_request_harms_neither_process(cache):
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            churn(cache, 0, 10)

    churn(cache, 0)
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(keep_busy)
        children = [
            multiprocessing.get_context("fork").Process(target=use_in_child, args=[cache], daemon=True)
            for _ in range(4)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
        done.set()
    parent.result()
    assert [child.exitcode for child in children] == [0] * 4
    assert churn(cache, 1) > 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_lock_held_at_a_fork_does_not_hang_the_child():
    cache = MemoryCache(BOUND)
    child = multiprocessing.get_context("fork").Process(target=use_in_child, args=[cache], daemon=True)
    with cache._entries._lock:
        child.start()
    child.join()
    assert child.exitcode == 0


def test_a_cache_pickles_as_its_settings(cache):
    cache.put({"a": pixels(0)})
    pickled = pickle.dumps(cache)
    assert len(pickled) < 300
    copy = pickle.loads(pickled)
    assert repr(copy) == repr(cache)
    assert held(copy, ["a"]) == (["a"] if isinstance(cache, CacheClient) else [])


def test_only_a_whole_sealed_array_is_stored_without_a_copy():
    cache, array = MemoryCache(), seal(pixels(0))
    cache.put({"whole": array[None], "part": array[:1]})
    assert [np.shares_memory(array, found) for found in cache.get(["whole", "part"])] == [True, False]


def test_open_cache(endpoint):
    mine = MemoryCache(1000)
    assert open_cache(mine) is mine
    assert open_cache(False) is None
    assert [type(open_cache(spec)) for spec in (None, True, endpoint)] == [
        MemoryCache,
        MemoryCache,
        CacheClient,
    ]
    for spec in (0, 1, "", "memory", b"ipc://a", {}):
        with pytest.raises(OptionError, match="ipc:///path/to/socket"):
            open_cache(spec)
    for size in (0, -1, 1.5, "1GB", True):
        with pytest.raises(OptionError, match="max_bytes"):
            MemoryCache(size)
    for timeout in (0, None, float("nan"), float("inf")):
        with pytest.raises(OptionError, match="timeout"):
            CacheClient(endpoint, timeout=timeout)
    with pytest.raises(OptionError, match="at most 128 bytes"):
        CacheClient(endpoint).get(["é" * 65])


def test_the_in_process_cache_loads_no_messaging_library():
    code = "import sys, mmproc.cache as c; c.open_cache(None); print({'zmq', 'msgspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
