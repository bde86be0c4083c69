"""The C library, and the other libraries that the process has loaded."""

import ctypes
import os

libc = ctypes.CDLL(None)
SignalAction = ctypes.c_char * 256  # room for a `struct sigaction`
sigaction = ctypes.PyDLL(None).sigaction

_ThreadAttributes = ctypes.c_int64 * 16  # room for a `pthread_attr_t`
_STACK_BYTES = 8 << 20  # Linux's usual size. macOS gives 512 KiB, and musl less.


def loaded_library(path: str | None) -> ctypes.CDLL:
    """Raises `OSError` unless the process has loaded it already."""
    return ctypes.CDLL(path, os.RTLD_NOLOAD)


def start_thread(function: int, argument: int) -> bool:
    """Runs native code on a thread that Python does not know. Gives False if the system refuses one."""
    libc.pthread_attr_init(attributes := _ThreadAttributes())
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    handle = ctypes.byref(ctypes.c_void_p())
    error = libc.pthread_create(handle, attributes, ctypes.c_void_p(function), ctypes.c_void_p(argument))
    libc.pthread_attr_destroy(attributes)
    return not error
