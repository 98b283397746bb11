"""Keeps QEMU from punching holes in the memory file that all clones of a template share.

For each page that its balloon takes, QEMU punches the file and then drops its private copy. If the
first fails it skips the second, so a seccomp filter reports success and does nothing.
"""

import ctypes
import struct

_PUNCH_HOLE, _KEEP_SIZE = 2, 1
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_X86_64, _FALLOCATE = 0xC000003E, 285
_SUCCEED, _ALLOW = 0x00050000, 0x7FFF0000
# An operation, how many to skip if true and if false, and an operand.
_PROGRAM = (
    (_LOAD, 0, 0, 4),  # the architecture
    (_IF_EQUAL, 0, 5, _X86_64),
    (_LOAD, 0, 0, 0),  # the call
    (_IF_EQUAL, 0, 3, _FALLOCATE),
    (_LOAD, 0, 0, 24),  # its mode
    (_IF_ANY_BIT, 0, 1, _PUNCH_HOLE),
    (_RETURN, 0, 0, _SUCCEED),
    (_RETURN, 0, 0, _ALLOW),
)
_libc = ctypes.CDLL(None)


def ignore_punches() -> None:
    """For good, in this thread and in the processes that it starts."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _PROGRAM))
    program = struct.pack("HP", len(_PROGRAM), ctypes.addressof(code))
    _libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), program)
    if _libc.fallocate(-1, _PUNCH_HOLE | _KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(1)):
        raise OSError("This host has no seccomp filters, which QEMU needs")
