import threading
from pathlib import Path

from skyvigil.io.files import prefetch_files


def test_a_worker_thread_can_close_the_generator():
    """The garbage collector does this after an error has left the generator unfinished."""
    is_suspended = threading.Event()

    def close_generator(path):
        assert is_suspended.wait(timeout=30)
        futures.close()
        return path.name

    futures = prefetch_files(close_generator, [Path("a.csv")])
    future = next(futures)
    is_suspended.set()
    assert future.result(timeout=30) == "a.csv"
