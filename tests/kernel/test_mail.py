import asyncio
import time

import pytest

import libos
from libos import limits

SEND = {"op": "send", "target": "inbox"}


async def test_messages_come_once_and_in_order_across_owners(open_kernel):
    here, there = open_kernel(), open_kernel()
    async with there.attach("inbox", session=True) as inbox:
        async with here.attach("sender", grants=[SEND]) as sender:
            first = asyncio.ensure_future(inbox.recv_message())
            await asyncio.sleep(0.01)
            for number in range(4):
                await sender.send("inbox", (number, b"x"))
            with pytest.raises(libos.Denied, match="No grant allows this send"):
                await sender.send(sender.pid, 1)
            with pytest.raises(libos.InvalidCall, match="No process is known as 'nobody'"):
                await sender.send("nobody", 1)
        assert await first == (sender.pid, (0, b"x"))
    here.send("inbox", "outside")
    async with here.attach("inbox", session=True) as inbox:
        assert [it[0] for it in await asyncio.gather(*(inbox.recv() for _ in "abc"))] == [1, 2, 3]
        assert await inbox.recv_message() == (None, "outside")
        with pytest.raises(TimeoutError, match="No message came"):
            await inbox.recv(timeout=0)
    here.verify()


@pytest.mark.parametrize("ticks", range(5))
async def test_a_cancelled_recv_loses_no_message(kernel, ticks):
    async with kernel.attach("inbox") as proc:
        kernel.send(proc.pid, "only")
        task = asyncio.ensure_future(proc.recv())
        for _ in range(ticks):
            await asyncio.sleep(0)
        task.cancel()
        (got,) = await asyncio.gather(task, return_exceptions=True)
        assert (got if got == "only" else await proc.recv(timeout=0)) == "only"
        assert kernel.show(proc.pid).mail == 0


def test_a_full_mailbox_and_an_ended_process_take_nothing(kernel, monkeypatch):
    monkeypatch.setattr(limits, "MAILBOX_MESSAGES", 2)
    inbox = kernel.attach("inbox")
    with kernel.attach("sender", grants=[SEND]) as proc:
        kernel.send("inbox", 1)
        proc.sync(proc.send("inbox", 2))
        with pytest.raises(libos.ProcessError, match="is full, with 2 messages"):
            proc.sync(proc.send("inbox", 3))
        assert inbox.sync(inbox.recv()) == 1
        proc.sync(proc.send("inbox", 3))
        inbox.close()
        with pytest.raises(libos.ProcessError, match="takes no messages"):
            proc.sync(proc.send(inbox.pid, 4))


def test_a_fork_inherits_no_mail_and_needs_approval_to_send_outside(kernel, image):
    kernel.attach("inbox")
    body = "await proc.now(); await proc.send('inbox', await proc.recv())"
    pid = kernel.run(image(body, f"grants: {[SEND]}")).pid
    kernel.send(pid, "for the source")
    fork = kernel.fork(pid)
    assert kernel.resume(fork).waits_for == ["mail"]
    kernel.send(fork, "for the fork")
    assert kernel.resume(fork).requests[0].rules == ["fork-rehearsal"]
    assert kernel.resume(pid).state == "done"
    assert kernel.show("inbox").mail == 1


def test_a_timer_counts_from_its_first_attempt(open_kernel, image):
    path = image("await proc.recv(timeout=3600)")

    async def begin(kernel, pid):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kernel.resume_async(pid), 0.1)

    kernel = open_kernel()
    asyncio.run(begin(kernel, pid := kernel.start(path)))
    later = open_kernel(clock=lambda: time.time() + 3600)
    assert "No message came within 3600 s" in later.resume(pid).error
