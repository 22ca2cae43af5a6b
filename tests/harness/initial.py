"""Initial values as docs/optimizers.md defines them, one rounded float32 operation at a time."""

import ctypes

import numpy as np

F = np.float32
LOW_WORD = 0xFFFFFFFF
xxh64 = ctypes.CDLL("libxxhash.so.0").XXH64
xxh64.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
xxh64.restype = ctypes.c_uint64


def philox(counter, key):
    """Philox4x32-10, on four arrays of 32-bit words that are held as uint64."""
    a, b, c, d = counter
    low, high = key & LOW_WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ low, second & LOW_WORD
        c, d = (first >> 32) ^ d ^ high, first & LOW_WORD
        low, high = (low + 0x9E3779B9) & LOW_WORD, (high + 0xBB67AE85) & LOW_WORD
    return a, b, c, d


def uniform(words):
    return ((2 * (words >> 8) + 1) / 2**24 - 1).astype(F)


def cubic(x, *divisors):
    a, b, c = (F(1) / F(divisor) for divisor in divisors)
    return F(1) + x * (a + x * (b + x * c))


def normal_pair(radius_words, angle_words):
    m, exponent = np.frexp((radius_words >> 1 | 1).astype(F))
    small = m < F(0.5**0.5)
    m, halvings = np.where(small, m * F(2), m), (31 - exponent + small).astype(F)
    s = (m - F(1)) / (m + F(1))
    radius = np.sqrt(halvings * F(np.log(4)) - F(4) * s * cubic(s * s, 3, 5, 7))
    radius = np.where(angle_words & 2, -radius, radius)
    angle = uniform(angle_words) * F(np.pi / 4)
    sine = angle * cubic(angle * angle, -6, 120, -5040)
    cosine = np.sqrt(F(1) - sine * sine)
    swap = angle_words & 1
    return radius * np.where(swap, sine, cosine), radius * np.where(swap, cosine, sine)


def initial_weights(name, seed, init, scale, dim, keys):
    """float32 [len(keys), dim] for uint64 `keys`, before rounding to the table's dtype."""
    if init == "zeros" or len(keys) == 0:
        return np.zeros((len(keys), dim), F)
    blocks, keys = np.meshgrid(np.arange((dim + 3) // 4, dtype=np.uint64), keys)
    counter = (keys & LOW_WORD, keys >> 32, blocks, np.zeros_like(blocks))
    words = philox(counter, xxh64(name.encode(), len(name.encode()), seed))
    if init == "uniform":
        units = [uniform(word) for word in words]
    else:
        units = [*normal_pair(*words[:2]), *normal_pair(*words[2:])]
    return np.stack(units, axis=-1).reshape(len(keys), -1)[:, :dim] * F(scale)
