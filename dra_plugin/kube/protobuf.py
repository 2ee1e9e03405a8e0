"""Edits a Kubernetes object in its protobuf form, field by field, leaving all other bytes as they are."""

from collections.abc import Callable, Iterator

CONTENT_TYPE = "application/vnd.kubernetes.protobuf"

_MAGIC = b"k8s\0"
_ENVELOPE_OBJECT = 2
_VARINT, _BYTES = 0, 2


def edit_object(data: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """Raises ValueError if `data` is no such object."""
    if not data.startswith(_MAGIC):
        raise ValueError("it is not in Kubernetes' protobuf form")
    return _MAGIC + edit_field(data.removeprefix(_MAGIC), _ENVELOPE_OBJECT, edit)


def edit_field(message: bytes, number: int, edit: Callable[[bytes], bytes]) -> bytes:
    return b"".join(field(n, edit(value)) if n == number else whole for n, value, whole in fields(message))


def value_of(message: bytes, number: int) -> bytes:
    return next((value for n, value, _ in fields(message) if n == number), b"")


def field(number: int, value: bytes | str | int) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _BYTES) + _varint(len(data)) + data


def fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each field's number, its content unless it is a number, and all of its bytes."""
    start = 0
    while start < len(message):
        tag, content = _read_varint(message, start)
        value, content = _read_varint(message, content)
        end = content + value if tag & 7 == _BYTES else content
        if tag & 7 not in (_VARINT, _BYTES) or end > len(message):
            raise ValueError("it has a field of an unknown kind, or is cut short")
        yield tag >> 3, message[content:end], message[start:end]
        start = end


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut short")
