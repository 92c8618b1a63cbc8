"""What runs first in the sandbox: it gives up its rights, and then runs one program.

It and the modules that it imports reach a bare interpreter as bytecode, so they import nothing else of ours. It writes
`mark` to stderr once it is confined, which tells a failure of the sandbox from a failure of the program.
"""

from __future__ import annotations

import ctypes
import errno
import marshal
import math
import os
import resource
import signal
import site
import struct
import sys

from rljob.processes.lifetime import die_with_parent
from rljob.sandbox.conventions import PROGRAM_FILE, STACK_BYTES, adopt, call, explain, load, new_module

TYPE_CHECKING = False  # importing typing would slow every test
if TYPE_CHECKING:
    from typing import Any, NoReturn

MEMORY_BYTES = 2**30
FILE_BYTES = 64 * 2**20

_TEST_MEMORY_BYTES = 2**28  # of data, for the process in which checks run
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_MASKED_EQUAL, _NOT_EQUAL = 7, 1
_CLONE_THREAD = 0x10000
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_WRITE_FILE, _READ_FILE, _CHANGE_FOLDER, _MAKE_BLOCK_DEVICE = 0x2, 0x4, 0x1FF0, 0x800  # Landlock's rights
_SECRETS = ("/var/run/secrets", "/run/secrets")  # where the kubelet and the clouds' webhooks mount tokens
_DENIED = (
    # The network, which a sidecar shares with its pod.
    "socket socketcall connect bind io_uring_setup "
    # New processes, so that one limit and one kill cover all that a program does.
    "fork vfork execve execveat setsid setpgid unshare setns "
    # Other processes of the same user.
    "tkill ptrace process_vm_readv process_vm_writev pidfd_open pidfd_send_signal pidfd_getfd setpriority "
    # Memory that the limit would not count, or that would outlive the program.
    "memfd_create memfd_secret shmget msgget semget mq_open add_key keyctl bpf userfaultfd perf_event_open "
    "prctl"
)
_SIGNALLING = "kill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
# These name a process that the kernel then signals: F_SETOWN and F_SETOWN_EX; FIOSETOWN and SIOCSPGRP.
_SETTING_AN_OWNER = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}


class _Comparison(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (("argument", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def filter_system_calls(may_signal: int) -> None:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def deny(name: str, *when: _Comparison, error: int = errno.EPERM) -> None:
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        comparisons = (_Comparison * len(when))(*when)
        # Below 0, this architecture has no such call.
        if number >= 0 and seccomp.seccomp_rule_add_array(rules, _ERRNO | error, number, len(when), comparisons):
            raise OSError(f"cannot forbid {name}")

    for name in _DENIED.split():
        deny(name)
    for name in _SIGNALLING.split():
        deny(name, _Comparison(0, _NOT_EQUAL, may_signal))
    for name, commands in _SETTING_AN_OWNER.items():
        for command in commands:
            deny(name, _Comparison(1, _MASKED_EQUAL, 0xFFFFFFFF, command))
    # Contest programs raise their limits. That succeeds, and changes nothing.
    deny("prlimit64", _Comparison(2, _NOT_EQUAL, 0), error=0)
    deny("setrlimit", error=0)
    deny("clone", _Comparison(0, _MASKED_EQUAL, _CLONE_THREAD, 0))
    deny("clone3", error=errno.ENOSYS)  # whose flags a filter cannot see; libc then uses clone
    if seccomp.seccomp_load(rules):
        raise OSError("cannot load the seccomp filter")


def restrict_files(rights: int) -> None:
    """Keeps these rights only in the current folder, where the kernel has Landlock.

    So a sidecar's programs leave nothing for each other. Whatever the rights, Landlock also closes the memory and the
    descriptors of all other processes. And where tokens are mounted, they can no longer be read.
    """
    hidden = {os.path.realpath(path) for path in _SECRETS if os.path.exists(path)}
    rules = [(".", rights), (os.devnull, rights & _WRITE_FILE)]
    if hidden:
        rules += [(path, _READ_FILE) for path in paths_around(hidden, "/")]
        rights |= _READ_FILE
    libc = ctypes.CDLL(None)
    create_ruleset, add_rule, restrict_self = 444, 445, 446  # the same on every architecture
    ruleset = libc.syscall(create_ruleset, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        return
    for path, kept in rules:
        descriptor = os.open(path, os.O_PATH)
        libc.syscall(add_rule, ruleset, 1, struct.pack("=Qi", kept, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.syscall(restrict_self, ruleset, 0)


def paths_around(hidden: set[str], folder: str) -> list[str]:
    """The fewest paths that cover a folder but for the hidden ones. Landlock has rules that allow, and none to deny."""
    paths = []
    for entry in os.scandir(folder):
        if entry.is_symlink() or entry.path in hidden:  # a link is judged by where it leads
            continue
        is_above = any(path.startswith(f"{entry.path}/") for path in hidden)
        paths += paths_around(hidden, entry.path) if is_above else [entry.path]
    return paths


def hide_from_programs() -> None:
    """Closes this process's memory and descriptors in /proc to others of its user, even without Landlock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)


def confine(order: dict[str, Any], may_signal: int) -> None:
    """Sets this process's limits, and takes away its files, network and other processes."""
    seconds = math.ceil(order["seconds"]) + 1
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_FSIZE: FILE_BYTES, resource.RLIMIT_CORE: 0}
    limits[resource.RLIMIT_NOFILE] = 256
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = MEMORY_BYTES
        die_with_parent()
        hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES if hard < 0 else hard, hard))
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    if order["filtered"]:
        restrict_files(_WRITE_FILE | _CHANGE_FOLDER)
        filter_system_calls(may_signal)
    elif sys.platform == "linux" and not order["show_last"]:
        restrict_files(_MAKE_BLOCK_DEVICE)  # the expected values are in other processes' memory
    signal.setitimer(signal.ITIMER_PROF, order["seconds"])


def interpret(source: str) -> None:
    """Runs a program, and prints the value of a last line that is an expression."""
    import ast

    names = new_module("__main__")
    body: list[Any] = ast.parse(source, PROGRAM_FILE).body
    shown = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), PROGRAM_FILE, "exec", dont_inherit=True), names)
    exec(compile(ast.Interactive(shown), PROGRAM_FILE, "single", dont_inherit=True), names)


def run_alone(order: dict[str, Any]) -> None:
    confine(order, os.getpid())
    os.write(2, order["mark"])
    try:
        if order["show_last"]:
            interpret(order["source"])
        elif order["call"] is None:
            load(order["source"], is_called=False, module_name="__main__")
        else:
            call(order["source"], order["call"])
    except Exception as error:
        sys.exit(explain(error))


def run_with_checks(order: dict[str, Any], test_file: int) -> NoReturn:
    """Forks the program's process, and becomes the test's."""
    from rljob.sandbox.checker import CheckerEnd, ProgramEnd, check

    hide_from_programs()
    requests = os.pipe()
    replies = os.pipe()
    if not (program := os.fork()):
        for descriptor in (test_file, requests[1], replies[0]):
            os.close(descriptor)
        confine(order, os.getpid())
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        os.write(replies[1], b".")
        ProgramEnd(requests[0], replies[1], order["source"]).serve()
    os.close(requests[0])
    os.close(replies[1])
    with open(test_file, "rb") as file:
        test = marshal.load(file)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test could catch a KeyboardInterrupt
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_TEST_MEMORY_BYTES, _TEST_MEMORY_BYTES))
    confine(order, program)
    if not os.read(replies[0], 1):  # it could not be confined, and has said why
        os.waitpid(program, 0)
        os._exit(1)
    os.write(2, order["mark"])
    check(CheckerEnd(replies[0], requests[1], program), test)


def main(order: dict[str, Any]) -> None:
    sys.path += order["packages"]
    site.setquit()  # the one thing of `site` that programs use
    if not order["show_last"]:
        adopt()
    if order["test_file"] is None:
        run_alone(order)
    else:
        run_with_checks(order, order["test_file"])
