import asyncio
import socket
import threading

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
