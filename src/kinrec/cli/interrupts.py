"""Exiting promptly on SIGINT or SIGTERM, without leaving a partially written file."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kinrec.utils.files import remove_temporary_directories

SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 1.0
SHOW_CURSOR = b"\x1b[?25h"


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Exit with status 128 + the signal's number within GRACE_SECONDS of a signal in SIGNALS.

    Python raises KeyboardInterrupt only between bytecode instructions, and a kernel or the compiler can block for long
    or swallow the exception. So a thread also receives the signal, and exits if the main thread does not unwind.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received_signals, finished = list[int](), threading.Event()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def wait_for_signals() -> None:
        while message := receiver.recv(1):
            if message[0] in SIGNALS:
                received_signals.append(message[0])
                if not finished.wait(GRACE_SECONDS):
                    _exit_immediately(message[0])

    watcher = threading.Thread(target=wait_for_signals, daemon=True)
    previous_wakeup_fd = signal.set_wakeup_fd(sender.fileno())
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    watcher.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_wakeup_fd)
        finished.set()
        sender.close()
        watcher.join()
        receiver.close()
        if received_signals:  # Even if the interrupt became another exception, or other threads are running.
            _exit_immediately(received_signals[0])


def restore_signal_handlers() -> None:
    """Disable the forced exit, for a command with its own shutdown, such as a server that drains its requests."""
    signal.set_wakeup_fd(-1)


def _exit_immediately(signal_number: int) -> None:
    remove_temporary_directories()
    os.write(2, SHOW_CURSOR * sys.stderr.isatty() + b"\nInterrupted.\n")
    os._exit(128 + signal_number)
