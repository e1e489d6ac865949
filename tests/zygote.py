"""Start a test's Pythons as forks of a process that has already imported torch and the like.

Under `preloaded("torch")`, `subprocess` and multiprocessing's spawn and forkserver get each new
Python from that process, the zygote. So do those Pythons, which covers a launcher's ranks and
their workers. The zygote never imports safeclient.

A new Python is a true child of the process that asked for it, with its own arguments, environment
(in /proc too), folder, descriptors, process group, random seeds, coverage and exit. Linux can hand
an orphan only to an ancestor, so each of them keeps an idle child as its own zygote.

What a fork cannot stand in for starts as usual: see `_can_fork`. Forks share one hash seed, and get
no limits, umask or signal settings from the asker.
"""

import atexit
import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib.machinery
import inspect
import multiprocessing.forkserver
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

_TORCH = ["boto3", "numpy.random", "torch", "torch.distributed.checkpoint", "torch._dynamo"]
LIBRARIES = {
    "boto3": ["boto3"],
    "torch": _TORCH,
    "streaming": [*_TORCH, "streaming"],
    "transformers": [*_TORCH, "transformers.trainer", "accelerate"],
    "frameworks": [*_TORCH, "streaming", "transformers.trainer", "accelerate", "lightning"],
}
_READ_AT_START = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "HF_", "FSSPEC_", "SAFECLIENT_FSSPEC")
_STANDARD = sys.stdlib_module_names | {"__main__", "__mp_main__"}
_DEADLINE = 90
_MOST_DESCRIPTORS = 200
_ROOM_FOR_ARGUMENTS, _ROOM_FOR_VARIABLES = 4096, 65536
_PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child
_spawnv_passfds = multiprocessing.util.spawnv_passfds
_zygotes = {}


class Request(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    folder: str
    descriptors: dict[int, int]  # from the number in the new process to the asker's
    group: int | None  # 0 for a new process group, and None for a new session


@contextlib.contextmanager
def preloaded(libraries):
    """A `with` block or a test's decorator. `libraries` is a key of `LIBRARIES`."""
    key = libraries, *sorted(_read_at_start(os.environ).items())
    if key not in _zygotes:
        _zygotes[key] = Zygote.start(LIBRARIES[libraries])
    with _zygotes[key].patches(), _own_forkserver():
        yield


@contextlib.contextmanager
def _own_forkserver():
    """multiprocessing keeps its forkserver, and other tests expect one that imported nothing."""
    server = multiprocessing.forkserver._forkserver
    with mock.patch.dict(vars(server), vars(type(server)())):
        try:
            yield
        finally:
            if server._forkserver_pid:
                os.kill(server._forkserver_pid, signal.SIGKILL)
                server._stop()


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


def _split_options(command):
    """Returns the values of -W, and the words from the script, -c or -m onwards."""
    filters, words = [], command[1:]
    while words and (words[0] in ("-u", "-B") or words[0].startswith("-W")):
        option = words.pop(0)
        if option.startswith("-W"):
            filters.append(option[2:] or words.pop(0))
    return filters, words


def _strings(words):
    return b"".join(os.fsencode(word) + b"\0" for word in words)


def _variables(environment):
    return _strings(f"{name}={value}" for name, value in environment.items())


class Zygote:
    """The asker's end of the connection to a zygote, which is the asker's child."""

    def __init__(self, pid, connection):
        self._pid, self._connection = pid, connection
        self._asker, self._session = os.getpid(), os.getsid(0)
        self._started_with = _read_at_start(os.environ)
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=connection.close)
        atexit.register(self._stop)

    @classmethod
    def start(cls, modules):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environment = os.environ | {"ROOM": " " * _ROOM_FOR_VARIABLES}
        environment = {k: v for k, v in environment.items() if not k.startswith("COVERAGE_")}
        command = [sys.executable, "-u", __file__, " " * _ROOM_FOR_ARGUMENTS, *modules]
        with theirs:
            as_stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            pid = os.posix_spawn(sys.executable, command, environment, file_actions=as_stdin)
        return cls(pid, ours)

    def _stop(self):
        self._connection.close()
        if os.getpid() == self._asker:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _can_fork(self, request):
        _, words = _split_options(request.command)
        return (
            request.command[0] == sys.executable
            and (os.getpid(), os.getsid(0)) == (self._asker, self._session)
            and bool(words)
            and (words[0] in ("-c", "-m") or Path(request.folder, words[0]).is_file())
            and "multiprocessing.resource_tracker" not in words[-1]  # it needs no library
            and _read_at_start(request.environment) == self._started_with
            and len(request.descriptors) <= _MOST_DESCRIPTORS
            and len(_strings(request.command)) < _ROOM_FOR_ARGUMENTS
            and len(_variables(request.environment)) < _ROOM_FOR_VARIABLES
        )

    def _fork(self, request):
        prctl = ctypes.CDLL(None).prctl
        ours, theirs = socket.socketpair()
        with self._lock, ours:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                with theirs:
                    descriptors = [theirs.fileno(), *request.descriptors.values()]
                    socket.send_fds(self._connection, [pickle.dumps(tuple(request))], descriptors)
                ours.settimeout(_DEADLINE)
                pid = ours.recv(32)
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        assert pid, f"the zygote could not start {request.command}"
        return int(pid)

    def patches(self):
        """Sends this process's new Pythons to the zygote, until the result is closed."""

        def execute_child(popen, *arguments):
            given = inspect.signature(_execute_child).bind(popen, *arguments).arguments
            request = _request_of_popen(given)
            if not (request and self._can_fork(request)):
                return _execute_child(popen, *arguments)
            popen.pid, popen._child_created = self._fork(request), True
            pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
            return popen._close_pipe_fds(*(given[name] for name in pipes))

        def spawnv_passfds(path, arguments, passed):
            descriptors = {int(number): int(number) for number in [0, 1, 2, *passed]}
            command = list(map(os.fsdecode, arguments))
            request = Request(command, dict(os.environ), os.getcwd(), descriptors, os.getpgid(0))
            if self._can_fork(request):
                return self._fork(request)
            return _spawnv_passfds(path, arguments, passed)

        stack = contextlib.ExitStack()
        stack.enter_context(mock.patch("subprocess.Popen._execute_child", execute_child))
        stack.enter_context(mock.patch("multiprocessing.util.spawnv_passfds", spawnv_passfds))
        return stack


def _request_of_popen(given):
    unusual = "shell", "executable", "preexec_fn", "uid", "gid", "gids"
    if any(given[name] for name in unusual) or not isinstance(given["args"], list | tuple):
        return None
    streams = enumerate([given["p2cread"], given["c2pwrite"], given["errwrite"]])
    descriptors = {number: number if ours == -1 else ours for number, ours in streams}
    descriptors |= {number: number for number in given["pass_fds"]}
    variables = os.environ if given["env"] is None else given["env"]
    group = given.get("process_group", -1)
    return Request(
        list(map(os.fsdecode, given["args"])),
        {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        os.path.abspath(given["cwd"] or "."),
        descriptors,
        None if given["start_new_session"] else os.getpgid(0) if group == -1 else group,
    )


def _fork_quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # numpy's and pyarrow's threads are ready for a fork
        return os.fork()


def _serve(connection):
    """The zygote's loop. It returns only in a new process, with that process's request."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())  # its group's are not for it
    while True:
        message, received, _, _ = socket.recv_fds(connection, 2**17, _MOST_DESCRIPTORS + 1)
        if not message:
            os._exit(0)
        adopted, announce_adoption = os.pipe()
        middle = _fork_quietly()
        if not middle:
            if _fork_quietly():
                os._exit(0)  # the asker adopts the orphan
            break
        os.waitpid(middle, 0)
        for descriptor in [adopted, announce_adoption, *received]:
            os.close(descriptor)
    connection.close()
    os.close(announce_adoption)
    os.read(adopted, 1)
    os.close(adopted)
    request = Request(*pickle.loads(message))
    reply, *descriptors = received
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    os.chdir(request.folder)
    os.environ.clear()  # first, because libc's variables lie in what is overwritten next
    _show_in_proc(request)
    os.environ.update(request.environment)
    os.write(reply, str(os.getpid()).encode())
    os.close(reply)
    _renumber(descriptors, list(request.descriptors))
    return request


def _show_in_proc(request):
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arg_start, arg_end, env_start, env_end = map(int, fields[45:49])
    for start, end, content in [
        (arg_start, arg_end, _strings(request.command)),
        (env_start, env_end, _variables(request.environment)),
    ]:
        ctypes.memmove(start, content.ljust(end - start, b"\0"), end - start)


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _become_a_new_python():
    """Returns in each new process, with its request and its own zygote."""
    connection = socket.socket(fileno=os.dup(0))
    while True:
        request = _serve(connection)
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        pid = _fork_quietly()
        if pid:
            connection.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            return request, Zygote(pid, ours)
        ours.close()
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in request.descriptors:  # or a reader of these pipes would see no end
            if number <= 2:
                os.dup2(nothing, number)
            else:
                os.close(number)
        os.close(nothing)


def _reset_what_imports_have_set(request):
    unbuffered = "-u" in request.command[1:2] or bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        buffering = 1 if number == 2 or (number == 1 and unbuffered) else -1
        new = os.fdopen(number, old.mode, buffering, old.encoding, old.errors, closefd=False)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    tempfile.tempdir = None
    importlib.invalidate_caches()
    multiprocessing.current_process().authkey = os.urandom(32)
    multiprocessing.process.ORIGINAL_DIR = request.folder
    if torch := sys.modules.get("torch"):
        sys.modules["numpy.random"].seed()
        torch.default_generator.seed()
        if "OMP_NUM_THREADS" in os.environ:
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if "COVERAGE_PROCESS_CONFIG" in os.environ:
        importlib.import_module("coverage").process_startup()


def _run(command):
    """Does what `python` does with these arguments."""
    filters, words = _split_options(command)
    sys.warnoptions += filters
    warnings._processoptions(filters)
    sys.orig_argv = command
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(words[1])
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(compile(words[1], "<string>", "exec"), vars(main))
    else:
        sys.argv = words
        main.__file__ = os.path.abspath(words[0])
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
        exec(compile(Path(words[0]).read_bytes(), main.__file__, "exec"), vars(main))


def _skip_teardown(names):
    """Taking the libraries apart takes 0.4 s. The program's own modules end as usual."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # before the destructors of C++
    for name in names:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.modules.pop(name, None)))


def _main():
    del sys.path[0]  # this folder has packages named torch and streaming
    libraries = []
    atexit.register(_skip_teardown, libraries)  # now, so that it runs after the libraries' own
    gc.disable()
    for module in sys.argv[2:]:
        with contextlib.suppress(ModuleNotFoundError):  # whoever needs it will say so
            importlib.import_module(module)
    libraries += [name for name in sys.modules if name.split(".")[0] not in _STANDARD]
    gc.freeze()
    gc.enable()
    request, zygote = _become_a_new_python()
    _zygotes["own"] = zygote.patches()
    _reset_what_imports_have_set(request)
    _run(request.command)


if __name__ == "__main__":
    _main()
