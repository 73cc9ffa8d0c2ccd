import asyncio
import contextlib
import socket
import threading
from subprocess import PIPE

import pytest

from stormsail.blocking.loop import HostLoop


def run(coroutine):
    with asyncio.Runner(loop_factory=HostLoop) as runner:
        return runner.run(coroutine)


@pytest.mark.parametrize("listening", [[False], [True], [False, True, True, False]])
def test_no_thread_goes_unheard_while_sockets_come_and_go(listening):
    async def hand_over(near):
        loop, answers = asyncio.get_running_loop(), []
        for number in range(2000):
            answer = loop.run_in_executor(None, str, number)
            if listening[number % len(listening)]:
                loop.add_reader(near, pytest.fail)
            else:
                loop.remove_reader(near)
            answers.append(await answer)
        loop.remove_reader(near)
        return answers

    near, far = socket.socketpair()
    with near, far:
        assert run(hand_over(near)) == [str(number) for number in range(2000)]


def test_sockets_and_timers_wake_it():
    async def listen(near, far):
        await asyncio.sleep(0.001)
        sender = threading.Thread(target=far.send, args=[b"paid"])
        asyncio.get_running_loop().call_soon(sender.start)
        heard = await asyncio.get_running_loop().sock_recv(near, 10)
        sender.join()
        return heard

    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        assert run(listen(near, far)) == b"paid"


def test_a_wait_that_is_nearly_over_as_it_begins_still_ends():
    def wait_often(loop):
        for _ in range(20_000):
            loop._write_to_self()
            loop._selector.select(0)
            loop._selector.select(1e-9)

    with contextlib.closing(HostLoop()) as loop:
        waiter = threading.Thread(target=wait_often, args=[loop], daemon=True)
        waiter.start()
        waiter.join(30)
        assert not waiter.is_alive()


def test_it_runs_subprocesses():
    async def shout(text):
        child = await asyncio.create_subprocess_exec("tr", "a-z", "A-Z", stdin=PIPE, stdout=PIPE)
        output, _ = await child.communicate(text)
        unheard = await asyncio.create_subprocess_exec("false")  # With no pipe, the loop is on no socket.
        return output, await unheard.wait()

    assert run(shout(b"paid")) == (b"PAID", 1)
