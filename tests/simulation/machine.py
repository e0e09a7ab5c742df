"""A fake machine: threads, locks, event loops, clocks and randomness, all driven by one seed.

`install` replaces parts of the standard library, so it comes before libos is imported, and only
in an interpreter that does nothing else. Every thread is a greenlet, and one runs at a time. Time
passes only while none can run. A node stands for an OS process: once it is dead, its threads never
run again, so no `finally` block of theirs does, as after `kill -9`.
"""

import asyncio
import concurrent.futures
import fcntl
import heapq
import itertools
import logging
import os
import random
import threading
import time
from contextlib import suppress

from greenlet import getcurrent, greenlet

EPOCH = 4_000_000_000  # later than any file, so that libos takes none for freshly changed
MOST_SWITCHES = 200_000

machine = None
_flock, _urandom = fcntl.flock, os.urandom


class Node:
    def __init__(self, name):
        self.name, self.alive = name, True
        self.globals = {}  # by module-level object of which each OS process has its own
        self.kept = []  # so that no finalizer of a dead process ever runs
        self.on_death = []


class Thread(greenlet):
    def __init__(self, node, work):
        super().__init__(parent=machine.hub)
        self.node, self.work = node, work
        self.ident = next(machine.serial)
        self.ticket = None  # of the wait that it is in

    def run(self):
        try:
            self.work()
        except BaseException as error:
            machine.on_error(error)


class Machine:
    def __init__(self, seed, on_error, singletons=()):
        """Each of `singletons` has `reset()`, and every node gets its own."""
        global machine
        machine = self
        self.order, self.entropy = random.Random(f"order {seed}"), random.Random(f"bytes {seed}")
        self.on_error, self.singletons = on_error, singletons
        self.now, self.offset = 1000.0, EPOCH  # monotonic; and the wall clock's lead on that
        self.restless = self.order.choice([0.02, 0.2, 0.6])  # how often a thread is preempted
        self.hub, self.serial = getcurrent(), itertools.count(2)
        self.threads, self.ready, self.timers = [], [], []
        self.lockers, self.lock_waiters = {}, []
        self.node = None
        self.switches = 0
        self.over = False

    def spawn(self, node, work):
        self.threads.append(thread := Thread(node, work))
        self.ready.append(thread)
        return thread

    def run(self):
        """Until `over`. False if that never comes."""
        ready, timers = self.ready, self.timers
        while not self.over:
            while timers and (not ready or timers[0][0] <= self.now):
                due, ticket, thread = heapq.heappop(timers)
                if thread.ticket == ticket and thread.node.alive:
                    self.now = max(self.now, due)
                    self.wake(thread)
            if not ready or self.switches > MOST_SWITCHES:
                return False
            thread = ready.pop(self.order.randrange(len(ready)))
            if thread.node.alive:
                self.switches += 1
                if thread.node is not self.node:
                    self._enter(thread.node)
                thread.switch()
        return True

    def _enter(self, node):
        self.node = node
        for each in self.singletons:
            fresh = each not in node.globals
            each.__dict__ = node.globals.setdefault(each, {})
            if fresh:
                each.reset()

    def wake(self, thread):
        if thread.ticket is not None:
            thread.ticket = None
            self.ready.append(thread)

    def park(self, seconds=None):
        """Until someone wakes this thread, or that long."""
        thread = getcurrent()
        thread.ticket = next(self.serial)
        if seconds is not None:
            heapq.heappush(self.timers, (self.now + max(seconds, 1e-6), thread.ticket, thread))
        self._leave()

    def preempt(self):
        if self.ready and self.order.random() < self.restless:
            self.ready.append(getcurrent())
            self._leave()

    def _leave(self):
        loop = asyncio._get_running_loop()  # asyncio keeps this by real thread
        asyncio._set_running_loop(None)
        self.hub.switch()
        asyncio._set_running_loop(loop)

    def kill(self, *nodes):
        """It does not return to a thread of theirs."""
        for node in nodes:
            node.alive = False
            for descriptor in [it for it, locker in self.lockers.items() if locker is node]:
                with suppress(OSError):
                    flock(descriptor, fcntl.LOCK_UN)
            while node.on_death:
                node.on_death.pop()()

    def halt_if_dead(self):
        if not self.node.alive:
            self._leave()


class Lock:
    def __init__(self):
        self.held, self.waiters = False, []

    def acquire(self, blocking=True, timeout=-1):
        if self.held and blocking:
            deadline = machine.now + timeout if timeout >= 0 else None
            while self.held and (deadline is None or machine.now < deadline):
                self.waiters.append(me := getcurrent())
                machine.park(deadline and deadline - machine.now)
                self.waiters.remove(me)
        taken, self.held = not self.held, True
        return taken

    def release(self, *_):
        self.held = False
        for waiter in self.waiters:
            machine.wake(waiter)

    def locked(self):
        return self.held

    def _at_fork_reinit(self):
        self.__init__()

    __enter__, __exit__ = acquire, release


class RLock(Lock):
    owner, depth = None, 0
    contested = False  # a thread may be preempted just before it takes this

    def acquire(self, blocking=True, timeout=-1):
        if self.owner is not (me := getcurrent()):
            if self.contested:
                machine.preempt()
            if not Lock.acquire(self, blocking, timeout):
                return False
            self.owner = me
        self.depth += 1
        return True

    def release(self, *_):
        self.depth -= 1
        if not self.depth:
            self.owner = None
            Lock.release(self)

    def _is_owned(self):
        return self.owner is getcurrent()

    __enter__, __exit__ = acquire, release


class Loop(asyncio.BaseEventLoop):
    """The standard loop, with no sockets to wait for."""

    def __init__(self):
        super().__init__()
        self._selector, self._sleeper, self._node = self, None, machine.node
        self._node.kept.append(self)

    def select(self, timeout):
        if timeout == 0:
            machine.preempt()
        else:
            self._sleeper = getcurrent()
            machine.park(timeout)
            self._sleeper = None

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        if self._sleeper is not None:
            machine.wake(self._sleeper)

    def is_closed(self):
        return self._closed or not self._node.alive

    def run_in_executor(self, _, function, *args):
        future = concurrent.futures.Future()

        def work():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

        machine.spawn(self._node, work)
        return asyncio.wrap_future(future, loop=self)


def flock(file, how):
    descriptor = file if isinstance(file, int) else file.fileno()
    if how & fcntl.LOCK_UN:
        machine.lockers.pop(descriptor, None)
        while machine.lock_waiters:
            machine.wake(machine.lock_waiters.pop())
        return _flock(descriptor, how)
    while True:
        try:
            _flock(descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            if how & fcntl.LOCK_NB:
                raise
            machine.lock_waiters.append(getcurrent())
            machine.park(0.001)  # closing a file frees its lock unseen
        else:
            machine.lockers[descriptor] = machine.node
            return None


def _sleep(seconds):
    until = machine.now + seconds
    machine.park(seconds)
    while machine.now < until:
        machine.park(until - machine.now)


def _start(thread):
    done = threading.Event()
    thread.join, thread.is_alive = done.wait, lambda: not done.is_set()
    machine.spawn(machine.node, lambda: (thread.run(), done.set()))


def install():
    Machine(0, None)  # for whatever reads a clock as it is imported
    logging.logThreads = False
    time.monotonic = time.perf_counter = threading._time = lambda: machine.now
    time.time = lambda: machine.now + machine.offset
    time.time_ns = lambda: int(time.time() * 1e9)
    time.sleep = _sleep
    os.urandom = random._urandom = lambda size: machine.entropy.randbytes(size)
    fcntl.flock = flock
    threading.Lock = threading._allocate_lock = Lock
    threading.RLock = RLock
    threading.Thread.start = _start
    threading.current_thread = threading.main_thread
    threading.get_ident = lambda: getattr(getcurrent(), "ident", threading.main_thread().ident)
    asyncio.new_event_loop = asyncio.events.new_event_loop = Loop


def hash_by_age(*classes):
    """A set of objects is in the order of their addresses, which no seed would reproduce."""

    def serial(self):
        try:
            return self._serial
        except AttributeError:
            self._serial = next(machine.serial)
            return self._serial

    for each in classes:
        each.__hash__ = serial
