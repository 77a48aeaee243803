"""From a file's bytes to chunks of complete UTF-8 lines. Each chunk is yielded as soon as it has arrived."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Buffer, Callable, Iterable, Iterator
from compression import zstd
from itertools import chain, filterfalse
from typing import IO

import numpy as np

from sapwood.runtime.errors import SapwoodError, format_values
from sapwood.runtime.limits import MAX_ROW_BYTES, validate_expansion

type Codec = Callable[..., io.BufferedIOBase]
ZIP, SIGNATURE_BYTES = b"PK\x03\x04", 10
CODECS: dict[bytes, Codec] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype", "content.xml", "xl/workbook.xml"}
ENCODING_SAMPLE_BYTES, ASCII_SAMPLE_BYTES, MIN_NON_ASCII_BYTES = 16 << 20, 1 << 10, 4 << 10


def take_bytes(chunks: Iterator[bytes], min_bytes: int) -> Iterator[bytes]:
    """Yield the next chunks, until they hold `min_bytes`."""
    while min_bytes > 0 and (chunk := next(chunks, None)) is not None:
        min_bytes -= len(chunk)
        yield chunk


def prepend_chunk(head: bytes, rest: Iterable[bytes]) -> Iterator[bytes]:
    return chain(iter([head]), rest)  # Unlike a list, an exhausted iterator releases `head`.


def count_lines(chunk: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))  # `bytes.count` takes ten times as long.


def find_codec(head: bytes) -> Codec | None:
    return next((codec for signature, codec in CODECS.items() if re.match(signature, head)), None)


def decompress_chunks(codec: Codec, chunks: Iterator[bytes], chunk_bytes: int) -> Iterator[bytes]:
    compressed, byte_count = _ChunkStream(chunks), 0
    with codec(compressed) as file:
        while chunk := file.read1(chunk_bytes):
            byte_count += len(chunk)
            validate_expansion(compressed.byte_count, byte_count)
            yield chunk


class _ChunkStream(io.RawIOBase):
    """A binary file over chunks, which counts the bytes that have been read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.pending, self.byte_count = chunks, memoryview(b""), 0

    def readinto(self, buffer: Buffer) -> int:
        self.pending = self.pending or memoryview(next(self.chunks, b""))
        size = min(len(view := memoryview(buffer)), len(self.pending))
        view[:size], self.pending = self.pending[:size], self.pending[size:]
        self.byte_count += size
        return size


def extract_member(file: IO[bytes], chunk_bytes: int) -> Iterator[bytes] | None:
    """Return the chunks of the only file in a zip archive, or None if the archive is a workbook."""
    archive = zipfile.ZipFile(file)
    if WORKBOOK_MEMBERS & {*archive.namelist()}:
        return None
    members = [info for info in archive.infolist() if not re.search(r"(^|/)(\.\w|\._|__MACOSX)|/$", info.filename)]
    if len(members) != 1:
        names = format_values(member.filename for member in members) or "no file"
        raise SapwoodError(f"The zip archive holds {names}. Extract the one file or directory to read.")
    validate_expansion(members[0].compress_size, members[0].file_size)
    try:
        content = archive.open(members[0].filename)
    except RuntimeError as error:  # Encrypted, or compressed with an unsupported method.
        raise SapwoodError(f"{error}. Extract the file first.") from None
    return iter(lambda: content.read(chunk_bytes), b"")


def resolve_encoding(encoding: str | None, chunks: Iterator[bytes], notes: list[str]) -> str:
    """Validate the user's `encoding`, or else detect one from the first `chunks`."""
    import chardet

    if encoding is None:  # ASCII is almost no evidence, and takes as long to analyze.
        first, later = next(chunks, b""), take_bytes(chunks, ENCODING_SAMPLE_BYTES)
        sample = b"".join(_take_non_ascii_chunks(prepend_chunk(first, later))) or first[:ASCII_SAMPLE_BYTES]
        result = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(sample) + 1)
        if (encoding := result["encoding"]) is None:
            raise SapwoodError("It is not text, a workbook, Parquet or Arrow. If it is text, pass its `encoding`.")
    try:
        "".encode(encoding)
    except LookupError:
        raise SapwoodError(f"There is no encoding {encoding!r}. Pass one such as utf-8 or cp1252.") from None
    if codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig"):
        return "utf-8-sig"
    notes.append(f"Read the text as {encoding}. If letters look wrong, pass `encoding`.")
    return encoding


def _take_non_ascii_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks that are not ASCII, until they have enough other bytes."""
    byte_count = 0
    for chunk in filterfalse(bytes.isascii, chunks):
        yield chunk
        if (byte_count := byte_count + int(np.count_nonzero(np.frombuffer(chunk, np.int8) < 0))) > MIN_NON_ASCII_BYTES:
            return


def decode_lines(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Yield the text as UTF-8, in chunks that end with a line feed. Every line ending becomes a line feed."""
    partial_line = b""
    for chunk in _transcode_chunks(chunks, encoding):
        if end := chunk.rfind(b"\n") + 1:
            yield _remove_byte_order_marks(partial_line + memoryview(chunk)[:end])
            partial_line = b""
        partial_line += chunk[end:]
        if len(partial_line) > MAX_ROW_BYTES:
            raise SapwoodError(f"A line is longer than the limit of {MAX_ROW_BYTES >> 20} MB. Is this a table?")
    if partial_line := partial_line.rstrip(b"\x1a"):  # Old Windows programs end a file with Ctrl-Z.
        yield _remove_byte_order_marks(partial_line + b"\n")


def _transcode_chunks(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder, offset = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True), 0
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode()
            offset += len(chunk)
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        offset += error.start if isinstance(error, UnicodeDecodeError) else 0
        raise SapwoodError(
            f"Near byte {offset:,} it is not {encoding.removesuffix('-sig')} text. Pass its `encoding`, such as cp1252."
        ) from None


def _remove_byte_order_marks(chunk: bytes) -> bytes:
    """Concatenated files have one at the start of each part."""
    if codecs.BOM_UTF8[:1] not in chunk:  # A search for one byte is much faster.
        return chunk
    return chunk.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
