"""CURVE keys, and the folder that `simmaster keygen` keeps them in.

    master.key_secret                 stays on the master's machine
    allowed/NAME.key                  the allow-list
    clients/NAME/client.key_secret    with the master.key beside it, all that one client needs

Each file is a ZeroMQ certificate.
"""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from simmaster.errors import ConfigError, brief
from simmaster.files import FilePath

DEFAULT_CLIENT = "default"
OWN = "."
"""The name of any key that a run has made for its own simulators. No file can give a key this name."""

_MASTER, _CLIENT, _MASTERS_PUBLIC = "master.key_secret", "client.key_secret", "master.key"
_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)


@dataclass(frozen=True)
class KeyPair:
    """A CURVE key pair, in Z85. No repr shows the secret."""

    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "KeyPair":
        return cls(*zmq.curve_keypair())


@dataclass(frozen=True)
class ClientKeys:
    pair: KeyPair
    master: bytes  # The master's public key.

    @classmethod
    def read(cls, folder: FilePath) -> "ClientKeys":
        """Read a client's key folder. Given the master's folder, read the keys of the client named `default`."""
        path = _existing(folder)
        if not os.path.lexists(path / _CLIENT) and os.path.lexists(path / "clients" / DEFAULT_CLIENT):
            path = path / "clients" / DEFAULT_CLIENT
        if not os.path.lexists(path / _CLIENT):
            raise ConfigError(f"{folder} has no {_CLIENT}. Name a folder under clients/ from `simmaster keygen`.")
        return cls(_read_pair(path / _CLIENT), _read(path / _MASTERS_PUBLIC)[0])

    @property
    def options(self) -> dict[str, bytes]:
        pair = self.pair
        return {"curve_serverkey": self.master, "curve_publickey": pair.public, "curve_secretkey": pair.secret}


@dataclass(frozen=True)
class MasterKeys:
    """A master's key pair, and its allow-list of clients' keys."""

    pair: KeyPair = field(default_factory=KeyPair.new)
    allowed: Path | None = None
    own: set[bytes] = field(default_factory=set)
    """The public keys of the run's own simulators."""

    @classmethod
    def read(cls, folder: FilePath) -> "MasterKeys":
        path = _existing(folder)
        if not os.path.lexists(path / _MASTER):
            raise ConfigError(f"{folder} has no {_MASTER}. A master needs the folder that `simmaster keygen` wrote.")
        for file in path.glob("allowed/*.key"):
            _check_name(file.stem, f"{file}: ")
            _read(file)
        return cls(_read_pair(path / _MASTER), path.absolute() / "allowed")

    def names(self) -> dict[bytes, str]:
        """Return the name of each public key that is allowed now. A list that cannot be read is an `OSError`."""
        names: dict[bytes, str] = {}
        files = []
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            files = sorted(self.allowed.iterdir()) if self.allowed else []
        for file in files:
            if file.suffix == ".key" and _NAME.fullmatch(file.stem):
                try:
                    names.setdefault(_read(file)[0], file.stem)
                except ConfigError as error:
                    if isinstance(cause := error.__context__, OSError) and cause.errno in _TRANSIENT_ERRORS:
                        raise cause from None
        return names | dict.fromkeys(self.own.copy(), OWN)

    def name_of(self, public: bytes) -> str | None:
        """Return a public key's client name, or None if it is not allowed. The allow-list is reread on each call."""
        if public in self.own:
            return OWN
        with suppress(OSError):
            return self.names().get(public)
        return None

    def for_own_client(self) -> ClientKeys:
        """Generate, allow and return keys for a simulator that the run starts. They are never written to a file."""
        self.own.add((pair := KeyPair.new()).public)
        return ClientKeys(pair, self.pair.public)


def keygen(folder: FilePath, clients: Sequence[str] = ()) -> dict[str, Path]:
    """Create and allow keys for new `clients`, and the master's if missing. Return each client's folder by name."""
    path = Path(folder).expanduser()
    folders = {name: path / "clients" / name for name in clients or [DEFAULT_CLIENT]}
    for name, own in folders.items():
        _check_name(name)
        if os.path.lexists(own) or os.path.lexists(path / "allowed" / f"{name}.key"):
            raise ConfigError(f"{folder} has keys for the client {name!r} already. Add another with --client NAME.")
    if os.path.lexists(path / _CLIENT):
        raise ConfigError(f"{folder} is a client's folder. Name the master's, or a new one.")
    try:
        if os.path.lexists(path / _MASTER):
            master = _read_pair(path / _MASTER)
        else:
            master = KeyPair.new()
            _write(path / _MASTER, master.public, master.secret)
        for name, own in folders.items():
            pair = KeyPair.new()
            _write(own / _CLIENT, pair.public, pair.secret)
            _write(own / _MASTERS_PUBLIC, master.public)
            _write(path / "allowed" / f"{name}.key", pair.public)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}.") from None
    return folders


def _check_name(name: str, where: str = "") -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{where}{brief(name)} cannot be a client's name. Use up to 64 letters, digits, _ and -.")


def _existing(folder: FilePath) -> Path:
    if not os.path.isdir(path := Path(folder).expanduser()):  # noqa: PTH112
        advice = "`simmaster keygen DIR` makes one for a master, and a client needs a copy of one under its clients/."
        raise ConfigError(f"there is no folder of keys at {folder}. {'Name its folder.' if path.is_file() else advice}")
    return path


def _write(file: Path, public: bytes, secret: bytes | None = None) -> None:
    """Write a key file, with its permissions set at creation. pyzmq's writer leaves a secret briefly readable."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if secret else 0o644), "wb") as out:
        out.write(b'curve\n    public-key = "%s"\n' % public + (b'    secret-key = "%s"\n' % secret if secret else b""))


def _read_pair(file: Path) -> KeyPair:
    public, secret = _read(file)
    if secret is None or zmq.curve_public(secret) != public:
        raise ConfigError(f"{file} is damaged: it does not hold a secret key and the public key that goes with it.")
    if file.stat().st_mode & 0o077:
        raise ConfigError(f"{file} is a secret, but other users may open it. Run: chmod 600 {file}")
    return KeyPair(public, secret)


def _read(file: Path) -> tuple[bytes, bytes | None]:
    """Return a key file's (public key, secret key or None). Error messages never show its contents."""
    from zmq.auth import load_certificate  # Here, since it imports asyncio, which no simulator needs.

    try:
        file.open("rb").close()
        public, secret = load_certificate(file)
        if all(len(key) == 40 and z85.decode(key) for key in (public, secret) if key is not None):
            return public, secret
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}.") from None
    except Exception:  # The decoder has several ways to object.
        pass
    raise ConfigError(f"{file} is damaged, or is not a ZeroMQ certificate.")
