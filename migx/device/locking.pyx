# cython: binding=True
"""Interrupt-safe locks.

In Python code, a signal handler can raise between a `with` statement's `__enter__` and its body. Compiled code runs no
signal handler there.
"""

import functools
import os
import threading


cdef class Mutex:
    """A reentrant lock, which is held across a fork. As a decorator, it is held during each call."""

    cdef object lock

    def __init__(self):
        self.lock = lock = threading.RLock()
        # The thread of a forked child has its parent's identifier, so it still owns the lock.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def __call__(self, function):
        acquire, release = self.lock.acquire, self.lock.release  # a `with` statement would look them up on each call

        @functools.wraps(function)
        def call_locked(*args):
            acquire()
            try:
                return function(*args)
            finally:
                release()

        return call_locked
