"""With this folder on PYTHONPATH, Python on Linux has macOS's known differences in the calls that simmaster makes.

It shows only that simmaster does not rely on what is taken away here. It is no substitute for running on macOS.
Each full sync adds the file's path to the file that FULL_SYNCS names.
"""

import errno
import fcntl
import os
import resource
import socket
import sys

import psutil

_F_GETPATH, _F_FULLFSYNC, _OPEN_MAX = 50, 51, 10_240
_fcntl, _killpg, _setrlimit = fcntl.fcntl, os.killpg, resource.setrlimit


def _control(descriptor, command, argument=0):
    if command not in (_F_GETPATH, _F_FULLFSYNC):
        return _fcntl(descriptor, command, argument)
    path = os.readlink(b"/proc/self/fd/%d" % descriptor)  # noqa: PTH115
    if command == _F_GETPATH:
        return path.ljust(len(argument), b"\0")
    with open(os.environ.get("FULL_SYNCS", os.devnull), "ab") as log:  # noqa: PTH123
        log.write(path + b"\n")
    return os.fsync(descriptor)


def _kill_group(group, number):
    if psutil.Process(group).status() == psutil.STATUS_ZOMBIE:
        raise PermissionError(errno.EPERM, "Operation not permitted")
    _killpg(group, number)


def _set_limit(which, limits):
    if which == resource.RLIMIT_NOFILE and limits[0] > _OPEN_MAX:
        raise ValueError("current limit exceeds maximum limit")
    _setrlimit(which, limits)


def _refuse_linux_paths(event, arguments):
    """Hide /proc, /sys and abstract sockets from simmaster's own code. Libraries have their own ways on macOS."""
    if event not in ("open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "socket.bind"):
        return
    if str(arguments[1 if event == "socket.bind" else 0]).startswith(("/proc/", "/sys/", "\0")):
        frame = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if frame and frame.f_globals["__name__"].startswith("simmaster."):
            raise PermissionError(errno.EACCES, "Permission denied")  # `Path.glob` has seen it, and skips only this.


del os.O_PATH, os.sched_getaffinity, os.sched_setaffinity, socket.TCP_INFO
fcntl.F_GETPATH, fcntl.F_FULLFSYNC, fcntl.fcntl = _F_GETPATH, _F_FULLFSYNC, _control
os.killpg, resource.setrlimit = _kill_group, _set_limit
sys.addaudithook(_refuse_linux_paths)
