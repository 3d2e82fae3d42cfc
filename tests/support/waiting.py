import time


def wait_until(condition, seconds=60):
    """Wait for something that another thread or process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} seconds"
        time.sleep(0.02)
    return found
