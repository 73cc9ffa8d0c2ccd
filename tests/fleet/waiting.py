import time


def eventually(condition, seconds=10):
    """Servers and other processes keep real time, and give no event to wait on."""
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "it never happened"
        time.sleep(0.005)
    return result
