import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from hybridseg.data.hash_index import HASH_BITS, MAX_DISTANCE, HashIndex
from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.io.geometry import Geometry
from hybridseg.transforms.perceptual_hash import compute_perceptual_hashes
from scans import generate_abdomen


def hash_image(image):
    return compute_perceptual_hashes(np.asarray(image.convert("RGB")).T)


def encode_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=60)
    return Image.open(buffer)


def make_masked_volume(seed):
    """Return a texture inside an outline that all seeds share, as registered brains do."""
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(48,) * 3), 1.5)
    inside = ((np.indices(texture.shape) - 24) ** 2).sum(axis=0) < 17**2
    return (inside * (500 + 300 * texture))[None]


@pytest.mark.parametrize(
    "convert",
    [
        encode_jpeg,
        lambda image: image.resize((96, 120)),
        lambda image: encode_jpeg(image.resize((400, 400))),
        lambda image: image.convert("L"),
        lambda image: image.point(lambda value: 0.6 * value + 20),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
    ],
    ids=["jpeg", "downsampled", "upsampled", "grey", "rescaled", "rotated"],
)
def test_copy_matches_only_its_original(convert):
    images = {str(seed): generate_retina_phantom(seed, 192)[0] for seed in range(6)}
    index = HashIndex({name: hash_image(image)[0] for name, image in images.items()})
    for name, image in images.items():
        assert index.find_matches(hash_image(convert(image))) == {name}


def test_volumes_match_by_texture_and_not_by_outline():
    geometry = Geometry((48,) * 3, np.eye(4))
    hashes = {str(n): compute_perceptual_hashes(make_masked_volume(n), geometry) for n in range(4)}
    index = HashIndex({name: variants[0] for name, variants in hashes.items()})
    copy = ndimage.zoom(make_masked_volume(2), (1, 1.5, 1.5, 1), order=1)[:, ::-1]
    flipped = Geometry(copy.shape[1:], np.diag([-1.0, 1, 1, 1]))
    assert index.find_matches(compute_perceptual_hashes(copy, flipped)) == {"2"}


def test_scans_of_one_phantom_match_only_their_copies():
    volumes = [generate_abdomen(seed)[0][None] for seed in range(6)]
    hashes = list(map(compute_perceptual_hashes, volumes))
    index = HashIndex({str(n): variants[0] for n, variants in enumerate(hashes[:3])})
    assert [index.find_matches(variants) for variants in hashes[3:]] == [set()] * 3
    assert index.find_matches(compute_perceptual_hashes(volumes[1] / 2 + 1024)) == {"1"}


def test_images_without_texture_have_no_hash():
    pixels = np.full((1, 64, 64), 7.0)
    assert compute_perceptual_hashes(pixels) == []
    pixels[0, 30:34, 30:34] = 100
    assert compute_perceptual_hashes(pixels) == []


def test_hash_matches_the_one_that_earlier_runs_stored():
    stored = "390514ee552199e549a169449ae137aa3b2178867042f8cec1d1d764f5763183"
    stored += "164bd884d130d152c5cf36b3837ad68a1e3b8e2f33b5f61bc67c99f1a654485f"
    pixels = np.random.RandomState(0).randint(0, 256, (3, 40, 50))
    current = compute_perceptual_hashes(pixels)[0]
    assert (int(stored, 16) ^ int(current, 16)).bit_count() < 4


def test_index_finds_near_hashes_among_few_candidates(monkeypatch):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2, (4000, HASH_BITS), np.uint8)
    index = HashIndex({str(n): np.packbits(row).tobytes().hex() for n, row in enumerate(bits)})
    candidate_counts, count_bits = [], np.bitwise_count
    monkeypatch.setattr(
        np, "bitwise_count", lambda rows: candidate_counts.append(len(rows)) or count_bits(rows)
    )
    for row in range(50):
        for distance, expected in ((MAX_DISTANCE // 2, {str(row)}), (MAX_DISTANCE + 1, set())):
            query = bits[row] ^ (rng.permutation(HASH_BITS) < distance)
            assert index.find_matches([np.packbits(query).tobytes().hex()]) == expected
    assert max(candidate_counts) < len(bits) / 20
