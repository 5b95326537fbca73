"""`dumps` and `loads`: msgpack, inside an LZ4 frame when large, with arrays as raw buffers.

`loads` takes untrusted bytes. It allocates nothing on a sender's word alone, and never unpickles.
"""

from contextlib import suppress
from typing import Any

import lz4.frame
import msgpack
import numpy as np

from simmaster.errors import SimmasterError, brief

MAX_MESSAGE_BYTES = 256 << 20
"""The limit on a message, both as sent and decompressed."""
MAX_VALUES = 1 << 20
"""The limit on the msgpack values in a message. An array's buffer is one value."""
COMPRESS_ABOVE_BYTES = 1024

_LZ4_MAGIC = b"\x04\x22\x4d\x18"
_LZ4_BEST_RATIO = 256
_PICKLE_HEADERS = tuple(bytes((0x80, protocol)) for protocol in range(2, 6))
_TOO_SMALL_TO_HARM = 512
_CHEAP_TO_COPY = 1 << 14
_LIST_HEADERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_HEADERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_DTYPES: dict[object, np.dtype[Any]] = {
    spelling: np.dtype(order + code)
    for code in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    for order in "<>|"
    for spelling in (order + code, (order + code).encode())
}
_SPELLINGS = {dtype: dtype.str for dtype in _DTYPES.values()}


class WireError(SimmasterError, ValueError):
    """A received message violates the protocol."""


def dumps(value: Any, *, compress: bool = True) -> bytes:
    """Encode `value` as msgpack, in an LZ4 frame if it is over 1 KiB and `compress` is true.

    NumPy arrays of numbers or booleans keep their dtype and shape. NumPy scalars become plain
    numbers, tuples lists and tensors arrays. Any other object is a `TypeError`.
    """
    if type(value) is int and 0 <= value < 128:  # The commonest action is its own encoding, and needs no packer.
        return bytes((value,))
    data: bytes = msgpack.packb(value, default=_pack_numpy)
    return compressed(data) if compress else data


def compressed(data: bytes, above: int = COMPRESS_ABOVE_BYTES) -> bytes:
    """Compress encoded data as an LZ4 frame if it has more than `above` bytes, or else return it unchanged."""
    return lz4.frame.compress(data) if len(data) > above else data


def loads(data: bytes) -> Any:
    """Decode one message, compressed or not. Anything malformed or over the limits is a `ValueError`."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise WireError(f"the message has {len(data):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}")
    if is_compressed(data):
        data = _decompress(data)
    try:
        if len(data) > _TOO_SMALL_TO_HARM:
            _check_structure(data)
        return msgpack.unpackb(data, object_hook=_unpack_array, ext_hook=_refuse_extension, strict_map_key=False)
    except WireError:
        raise
    except msgpack.StackError:
        raise WireError("the message is nested too deeply") from None
    except msgpack.ExtraData:
        raise WireError(f"the message is not one msgpack value: bytes follow the first{_format_hint(data)}") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"the message is not msgpack, or is cut short ({str(error) or 'bad format'})") from None


def is_compressed(data: bytes) -> bool:
    """Whether `data` is an LZ4 frame. No single msgpack value begins with these four bytes."""
    return data[:4] == _LZ4_MAGIC


def first_of_list(data: bytes) -> bytes | str | None:
    """Return the short text or bytes at the head of an encoded list, even if the rest cannot be decoded."""
    with suppress(RuntimeError, ValueError, msgpack.UnpackException):
        if is_compressed(data):
            context = lz4.frame.create_decompression_context()
            data, *_ = lz4.frame.decompress_chunk(context, data, max_length=_TOO_SMALL_TO_HARM)
        reader = msgpack.Unpacker(max_buffer_size=_TOO_SMALL_TO_HARM, max_array_len=8, max_map_len=0)
        reader.feed(data[:_TOO_SMALL_TO_HARM])
        if reader.read_array_header() and isinstance(first := reader.unpack(), bytes | str):
            return first
    return None


def _format_hint(data: bytes) -> str:
    if data.startswith(_PICKLE_HEADERS):
        return (
            ". It looks like a pickle, which is never read. tensorpack's simulators pickle by default: "
            "start them with TENSORPACK_SERIALIZE=msgpack"
        )
    return ". It looks like JSON" if data.startswith((b"[", b"{")) else ""


def _decompress(frame: bytes) -> bytes:
    try:
        declared = lz4.frame.get_frame_info(frame)["content_size"]  # 0 if the sender left it out
        if declared > MAX_MESSAGE_BYTES:
            raise WireError(f"the LZ4 frame declares {declared:,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}")
        room = min(declared or MAX_MESSAGE_BYTES, len(frame) * _LZ4_BEST_RATIO)
        context = lz4.frame.create_decompression_context()
        data, used, complete = lz4.frame.decompress_chunk(context, frame, max_length=room)
    except RuntimeError as error:
        raise WireError(f"the LZ4 frame is damaged ({error})") from None
    if not complete and len(data) == MAX_MESSAGE_BYTES:
        raise WireError(f"the LZ4 frame holds more than the limit of {MAX_MESSAGE_BYTES:,} bytes")
    if not complete or used != len(frame):
        raise WireError("the LZ4 frame is cut short, or bytes follow it")
    return bytes(data)


def _check_structure(data: bytes) -> None:
    """Scan msgpack data without decoding it, and raise if a declared length is false or there are too many values."""
    reader = msgpack.Unpacker(max_buffer_size=len(data), max_array_len=MAX_VALUES, max_map_len=MAX_VALUES)
    reader.feed(data)
    if len(data) <= MAX_VALUES:  # A value takes at least a byte.
        reader.skip()
        return
    declared, read = 1, 0
    while read < declared:
        position = reader.tell()
        header = data[position] if position < len(data) else None
        if header in _LIST_HEADERS:
            declared += reader.read_array_header()
        elif header in _MAP_HEADERS:
            declared += 2 * reader.read_map_header()
        else:
            reader.skip()
        read += 1
        if declared > MAX_VALUES:
            raise WireError(f"the message has more than {MAX_VALUES:,} values; send large data as arrays")


def _pack_numpy(value: object) -> object:
    if isinstance(value, np.ndarray) and (spelling := _SPELLINGS.get(value.dtype)):
        buffer = np.ndarray.tobytes(value) if value.nbytes <= _CHEAP_TO_COPY else np.ascontiguousarray(value).data
        return {b"nd": True, b"type": spelling, b"kind": b"", b"shape": value.shape, b"data": buffer}
    if isinstance(value, np.generic) and value.dtype.str in _DTYPES:
        return value.item()
    if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__array__"):  # A tensor.
        return _pack_numpy(np.asarray(value)[()])
    if isinstance(value, int):  # msgpack hands over those that it cannot hold.
        raise TypeError("a whole number of more than 64 bits cannot be sent")
    what = f"an array of dtype {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise TypeError(f"{what} cannot be sent: only numbers, text, bytes, lists, maps and numeric arrays can")


def _unpack_array(fields: dict[Any, Any]) -> Any:
    """Decode an array in msgpack-numpy's layout. Other maps pass through."""
    if b"nd" not in fields:
        return fields
    name, shape, buffer = fields.get(b"type"), fields.get(b"shape", []), fields.get(b"data")
    dtype = _DTYPES.get(name) if type(name) is str or type(name) is bytes else None
    if dtype is None or fields.get(b"kind"):
        raise WireError(f"an array has dtype {brief(name)}; only numbers and booleans are allowed")
    if type(shape) is not list or len(shape) > 32:
        raise _bad_shape(shape)
    size = dtype.itemsize
    for length in shape:
        if type(length) is not int or length < 0:
            raise _bad_shape(shape)
        size *= length
    if type(buffer) is not bytes or len(buffer) != size:
        raise WireError(f"an array's data does not fill its shape {brief(shape)} of {dtype.name}")
    # Each is a copy: writable, aligned and in this machine's byte order.
    if dtype.kind == "b":
        array = np.ndarray(shape, np.uint8, buffer).astype(bool)
    elif dtype.isnative:
        array = np.ndarray(shape, dtype, bytearray(buffer))
    else:
        array = np.ndarray(shape, dtype, buffer).astype(dtype.newbyteorder())
    return array if fields[b"nd"] else array.reshape(())[()]


def _bad_shape(shape: object) -> WireError:
    return WireError(f"an array has the shape {brief(shape)}, which is not a list of sizes")


def _refuse_extension(code: int, data: bytes) -> None:
    raise WireError(f"the message holds a msgpack extension (type {code}), which the protocol does not use")
