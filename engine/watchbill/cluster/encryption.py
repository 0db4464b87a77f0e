"""Payload encryption for a single recipient (HPKE, RFC 9180), so that Temporal's history contains no
plaintext.

A prompt contains a turn's token, and a log contains whatever its program printed, including keys.
"""

import zlib
from base64 import b64decode, b64encode
from typing import BinaryIO

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from watchbill.cluster.messages import Ciphertext

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_BLOCK_BYTES, _MAX_BLOCKS = 2**16, 2**9
KEY_BYTES = 32


def encrypt_bytes(content: bytes, public_key: str) -> Ciphertext:
    return _encrypt_compressed_bytes(zlib.compress(content, 1), public_key)


def encrypt_file_chunk(file: BinaryIO, max_length: int, public_key: str) -> Ciphertext:
    """Read `file` and encrypt its content for `public_key` until the ciphertext reaches `max_length`.

    The ciphertext may exceed `max_length` by one block.
    """
    compressor, compressed = zlib.compressobj(1), bytearray()
    for _ in range(_MAX_BLOCKS):
        if len(compressed) * 4 >= max_length * 3 or not (block := file.read(_BLOCK_BYTES)):
            break
        compressed += compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)
    return _encrypt_compressed_bytes(bytes(compressed) + compressor.flush(), public_key)


def _encrypt_compressed_bytes(compressed: bytes, public_key: str) -> Ciphertext:
    recipient_key = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return b64encode(_SUITE.encrypt(compressed, recipient_key)).decode()


class KeyPair:
    def __init__(self, secret: bytes) -> None:
        self._private_key = X25519PrivateKey.from_private_bytes(secret)
        self.public_key = self._private_key.public_key().public_bytes_raw().hex()

    def decrypt_bytes(self, ciphertext: Ciphertext) -> bytes:
        return zlib.decompress(_SUITE.decrypt(b64decode(ciphertext), self._private_key))
