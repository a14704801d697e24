import io
import json
import math
import pickle

import numpy as np
import pytest
import torch
from emulated import emulated
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image
from scipy import ndimage, stats

from feint import FeintError
from feint.threats.transforms import CHANGES, Changes
from feint.threats.transforms.patterns import normal
from feint.threats.transforms.sensor import poisson

FILLS = ["black", "white", "grey", "edge", "reflect"]
BOUNDS = [(0, 1), (-1, 1), (0, 255), (-0.4242, 2.8215)]
GEOMETRY = {"rotate": 180, "shift": 5, "scale": 0.5}
KEYS = torch.arange(4)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def pictures(*shape):
    return torch.randint(256, shape, generator=seeded()) / 255


def changed(name, x, *values, limit=None, **options):
    changes = Changes.of({name: limit or abs(values[0])}, **options)
    parameters = torch.tensor([values], dtype=torch.float64).expand(len(x), -1)
    return changes.apply(x, parameters, keys=torch.arange(len(x)))


def as_image(x):
    return Image.fromarray((x * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())


def from_image(image):
    return torch.tensor(np.atleast_3d(image)).permute(2, 0, 1) / 255


@st.composite
def cases(draw):
    """Some changes, four pictures with values on their bounds, parameters and keys."""
    shape = draw(st.integers(1, 4)), draw(st.integers(5, 33)), draw(st.integers(5, 33))
    names = draw(st.sets(st.sampled_from(list(CHANGES)), min_size=1, max_size=3))
    limits = {n: draw(st.sampled_from(CHANGES[n].strengths(*shape[1:]))) for n in sorted(names)}
    low, high = draw(st.sampled_from(BOUNDS))
    changes = Changes.of(limits, (low, high), draw(st.sampled_from(FILLS)))
    changes.check(shape)
    generator = seeded(draw(st.integers(0, 2**31)))
    x = low + (high - low) * (1.4 * torch.rand(4, *shape, generator=generator) - 0.2)
    x[3] = draw(st.sampled_from([low, high]))
    keys = torch.randint(-(2**62), 2**62, (4,), generator=generator)
    return changes, x.clamp(low, high), changes.sample(4, generator), keys


@given(cases(), st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
def test_results_stay_in_bounds_and_the_identity_is_exact(case, dtype):
    changes, x, parameters, keys = case
    x = x.to(dtype).clamp(*changes.bounds)
    parameters[1], before = changes.identity, x.clone()
    result = changes.apply(x, parameters, keys=keys)
    assert result.dtype == dtype and result.shape == x.shape and torch.equal(x, before)
    assert torch.equal(result, result.clamp(*changes.bounds))
    assert torch.equal(result[1], x[1])


@given(cases())
def test_a_row_does_not_depend_on_its_batch(case):
    changes, x, parameters, keys = case
    with torch.autocast("cpu"):
        together = changes.apply(x, parameters, keys=keys)
    alone = torch.cat([changes.apply(x[[r]], parameters[[r]], keys=keys[[r]]) for r in range(4)])
    assert torch.allclose(together, alone, rtol=0, atol=1e-5 * np.ptp(changes.bounds))


@given(cases())
def test_parameters_lie_in_the_box_and_the_record_rebuilds_it(case):
    changes, x, parameters, keys = case
    for values in (parameters, changes.at_limit(keys), changes.identity):
        assert ((changes.low <= values) & (values <= changes.high)).all()
    assert changes.finest(x.shape[1:]).shape == (len(changes.names),)
    assert (changes.finest(x.shape[1:]) > 0).all()
    assert Changes.of(**json.loads(json.dumps(changes.record()))) == changes
    assert pickle.loads(pickle.dumps(changes)) == changes
    assert changes.text(changes.identity) == "no change" != changes.text(changes.at_limit(keys)[0])


@pytest.mark.parametrize("name", CHANGES)
def test_bounds_and_devices_make_no_difference(name):
    x, limit = pictures(4, 3, 20, 28), {name: CHANGES[name].strengths(20, 28)[2]}
    changes = Changes.of(limit, fill="grey")
    parameters = changes.sample(4, seeded())
    parameters[0] = changes.identity
    expected = changes.apply(x, parameters, keys=KEYS)
    other = Changes.of(limit, (-1, 3), "grey").apply(4 * x - 1, parameters, keys=KEYS)
    assert torch.allclose((other + 1) / 4, expected, atol=1e-5)
    with emulated() as device:
        remote = changes.apply(x.to(device), parameters, keys=KEYS.to(device))
        assert remote.device == device
        remote = remote.cpu()
    assert torch.allclose(remote, expected, atol=1e-5)


@pytest.mark.parametrize("side", [28, 32, 96])
@pytest.mark.parametrize("name", CHANGES)
def test_each_strength_changes_more_than_the_last(name, side):
    smooth = ndimage.gaussian_filter(pictures(8, 3, side, side).numpy(), (0, 0, 1.5, 1.5))
    x, keys = torch.tensor(0.4 + 0.15 * stats.zscore(smooth, None)).clamp(0, 1), torch.arange(8)
    sizes = []
    for strength in CHANGES[name].strengths(side, side):
        changes = Changes.of({name: strength})
        sizes.append((changes.apply(x, changes.at_limit(keys), keys=keys) - x).square().mean())
    assert len(sizes) == 5 and sizes[0].sqrt() > 0.5 / 255 and (np.diff(sizes) > 0).all()


@pytest.mark.parametrize("name", CHANGES)
def test_gradients_reach_the_picture(name):
    changes = Changes.of({name: CHANGES[name].strengths(8, 9)[3]}, (-1, 2), "white")
    x = 0.6 * pictures(2, 3, 8, 9).double() + torch.rand(2, 3, 8, 9, generator=seeded()) / 99
    parameters = changes.sample(2, seeded(1)).requires_grad_()
    inputs = x.requires_grad_(), parameters

    def apply(x, values=parameters.detach()):  # noqa: B008
        return changes.apply(x, values, keys=KEYS[:2])

    if name in ("shot", "jpeg"):
        assert torch.allclose(torch.autograd.grad(apply(x).sum(), x)[0], torch.ones_like(x))
    else:
        assert torch.autograd.gradcheck(
            apply, inputs[: 1 if name == "resolution" else 2], fast_mode=True
        )


@pytest.mark.parametrize(
    "name", ["rotate", "defocus", "motion", "brightness", "resolution", "jpeg"]
)
def test_black_pixels_have_gradients(name):
    changes = Changes.of({name: CHANGES[name].strengths(28, 28)[0]}, (-1, 1))
    x = torch.full((1, 1, 28, 28), -1.0, requires_grad=True)
    changes.apply(x, changes.at_limit(KEYS[:1])).sum().backward()
    assert (x.grad[..., 5:-5, 5:-5] > 0.5).all()


def test_jpeg_does_not_magnify_rounding_at_half_a_level():
    x = (pictures(1, 3, 16, 16) + 0.5 / 255).clamp(max=0.9)
    assert torch.equal(changed("jpeg", x + 1e-6, 50), changed("jpeg", x - 1e-6, 50))


def test_a_pose_is_torchvisions():
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    x, changes = pictures(4, 3, 17, 24), Changes.of(GEOMETRY)
    poses = changes.sample(4, seeded())
    for one, ours, (degrees, right, down, growth) in zip(
        x, changes.apply(x, poses), poses.tolist(), strict=True
    ):
        theirs = functional.affine(
            one, -degrees, [right, down], 1 + growth, [0, 0], interpolation=2
        )
        assert torch.allclose(ours, theirs, atol=1e-4)
    assert torch.allclose(changed("rotate", x, 20), functional.rotate(x, 20, 2), atol=1e-4)


@pytest.mark.parametrize(
    ("fill", "mode", "value"),
    [("black", "grid-constant", 0), ("grey", "grid-constant", 0.5), ("edge", "nearest", 0)],
)
def test_rotation_is_scipys(fill, mode, value):
    x = pictures(1, 1, 15, 22)
    theirs = ndimage.rotate(x[0, 0].numpy(), 25, reshape=False, order=1, mode=mode, cval=value)
    assert np.allclose(changed("rotate", x, 25, fill=fill)[0, 0], theirs, atol=1e-5)


@given(st.integers(-5, 5), st.integers(-5, 5), st.sampled_from(FILLS), st.sampled_from(BOUNDS[:3]))
def test_whole_shifts_copy_values(right, down, fill, bounds):
    x = bounds[0] + np.ptp(bounds) * pictures(1, 1, 13, 28)
    value = {"black": bounds[0], "white": bounds[1], "grey": sum(bounds) / 2}.get(fill)
    mode = {"edge": "edge", "reflect": "symmetric"}.get(fill, "constant")
    padded = np.pad(x[0, 0], 5, mode, **({} if value is None else {"constant_values": value}))
    ours = changed("shift", x, right, down, limit=5, fill=fill, bounds=bounds)[0, 0]
    assert np.array_equal(ours, padded[5 - down :, 5 - right :][:13, :28])


def test_boxes_and_masks_follow_the_picture():
    changes, masks = Changes.of(GEOMETRY), torch.zeros(4, 40, 50, dtype=torch.uint8)
    masks[:, 14:20, 26:34] = 7
    poses = changes.sample(4, seeded())
    centres = changes.matrices(poses, 40, 50) @ torch.tensor([30.0, 17.0, 1.0]).double()
    moved, seen = changes.moved(masks, poses, 255), changes.apply(masks[:, None] / 7, poses)[:, 0]
    assert moved.dtype == torch.uint8 and moved.unique().tolist() == [0, 7, 255]
    for centre, labels, picture in zip(centres, moved, seen, strict=True):
        for weights, error in ((labels == 7, 0.5), (picture, 0.15)):
            found = np.array(ndimage.center_of_mass(weights.numpy()))[::-1] + 0.5
            assert np.allclose(found, centre, atol=error)


def test_half_a_pixel_moves_all_labels_alike():
    masks = torch.arange(28).expand(1, 28, 28)
    moved = Changes.of({"shift": 1}).moved(masks, torch.tensor([[0.5, 0.0]]), -1)
    assert torch.equal(moved, masks - 1)


def spread(name, *values):
    """The covariance, to the right and upwards, of what a point becomes."""
    x = torch.zeros(1, 1, 61, 61, dtype=torch.float64)
    x[..., 30, 30] = 1
    weights = changed(name, x, *values).flatten()
    places = torch.cartesian_prod(*[torch.arange(-30, 31)] * 2).flip(1) * torch.tensor([1, -1])
    assert weights.sum() == pytest.approx(1) and (weights @ places.double()).norm() < 1e-9
    return np.cov(places.T, aweights=weights, ddof=0)


def test_a_point_becomes_a_disc_or_a_streak():
    bilinear = np.eye(2) / 6
    assert np.allclose(spread("defocus", 6), np.eye(2) * 6**2 / 4 + bilinear, atol=0.05)
    direction = np.array([math.cos(math.pi / 6), math.sin(math.pi / 6)])
    streak = np.outer(direction, direction) * 20**2 / 12
    assert np.allclose(spread("motion", 20, 30), streak + bilinear, atol=0.05)


def test_a_square_covers_its_area_in_its_place():
    x = torch.ones(1, 1, 20, 30)
    corner = changed("occlusion", x, 0.25, 1, 0)
    assert (corner[..., :5, 25:] == 0).all() and corner.sum() == 600 - 25
    assert (1 - changed("occlusion", x, 0.33, 0.41, 0.7)).sum() == pytest.approx(6.6**2, rel=1e-5)


@pytest.mark.parametrize("amount", [0.3, -0.3])
def test_brightness_and_contrast_are_imagenet_cs(amount):
    x = pictures(1, 3, 9, 9)
    x[..., 0] = 0
    hsv = rgb_to_hsv(x[0].permute(1, 2, 0).numpy())
    hsv[..., 2] = np.clip(hsv[..., 2] + amount, 0, 1)
    ours = changed("brightness", x, amount)[0].permute(1, 2, 0)
    assert np.allclose(ours, hsv_to_rgb(hsv), atol=1e-5)
    soft = 0.3 + 0.4 * x
    ours = changed("contrast", soft, amount)
    assert torch.allclose(ours.mean((2, 3)), soft.mean((2, 3)))
    assert torch.allclose(ours.std((2, 3)), (1 + amount) * soft.std((2, 3)))


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_and_resolution_are_pillows(channels):
    x, file = pictures(1, channels, 25, 35), io.BytesIO()
    image = as_image(x[0])
    image.save(file, "JPEG", quality=18)
    assert torch.equal(changed("jpeg", x, 18)[0], from_image(Image.open(file)))
    blocks = image.resize((7, 5), Image.BOX).resize(image.size, Image.NEAREST)
    assert torch.allclose(changed("resolution", x, 0.2)[0], from_image(blocks), atol=1.1 / 255)


@pytest.mark.parametrize("shape", [(400, 1, 27, 21), (5, 2, 16, 9)])
def test_grey_pictures_in_one_batch_are_each_their_own_jpeg(shape):
    x, qualities = pictures(*shape), torch.where(torch.arange(shape[0]) % 5 == 0, 60.0, 18.0)
    ours = Changes.of({"jpeg": 18}).apply(x, qualities[:, None])
    for planes, quality, found in zip(x, qualities, ours, strict=True):
        as_image(planes[-1:]).save(file := io.BytesIO(), "JPEG", quality=int(quality))
        assert torch.equal(found[-1:], from_image(Image.open(file)))


def test_fog_replaces_its_share_and_has_a_pattern_for_each_key():
    x = torch.zeros(4, 1, 64, 64)
    x[..., 0, 0] = 1
    other = x.clone()
    other[..., 32:] = 1
    fog = changed("fog", x, 0.6)
    assert torch.allclose(changed("fog", other, 0.6) - fog, 0.4 * (other - x), atol=1e-6)
    clouds = fog[..., 1:, :]
    assert clouds.max() <= 0.6 + 1e-6 and not torch.allclose(clouds[0], clouds[1], atol=0.05)
    assert clouds.diff().std() < 0.2 * clouds.std()


def test_noise_is_normal_and_independent():
    noise = (changed("noise", torch.full((4, 3, 64, 64), 0.5), 0.05) - 0.5).flatten(1) / 0.05
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    shot = normal(KEYS, "shot", (noise.shape[1],), noise)
    correlations = np.corrcoef(torch.cat([noise, noise.roll(1, 1), shot]))
    assert np.abs(correlations - np.eye(12)).max() < 0.04


@pytest.mark.parametrize("name", ["noise", "shot", "fog"])
def test_large_pictures_get_the_same_pattern_on_every_device(name):
    changes, x = Changes.of({name: CHANGES[name].levels[0]}), pictures(4, 3, 130, 150)
    parameters = changes.at_limit(KEYS)
    with emulated() as device:
        remote = changes.apply(x.to(device), parameters, keys=KEYS).cpu()
    assert torch.allclose(remote, changes.apply(x, parameters, keys=KEYS), atol=1e-5)


def test_patterns_without_keys_follow_the_generator():
    changes, x = Changes.of({"noise": 0.1}), torch.full((2, 1, 8, 8), 0.5)
    a, b, c = (changes.apply(x, changes.high[None], None, seeded(seed)) for seed in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c) and not torch.equal(a[0], a[1])


@pytest.mark.parametrize("mean", [0, 0.01, 0.1, 0.3, 0.7, 1, 2, 5, 60, 1000])
def test_counts_of_photons_are_poissons(mean):
    quantiles = (np.arange(20000) + 0.5) / 20000
    z = torch.tensor(stats.norm.ppf(quantiles)).float()
    counts = poisson(torch.full_like(z, mean), z).numpy()
    errors = np.abs(counts - stats.poisson.ppf(quantiles, mean))
    assert errors.mean() < 0.015 and counts.mean() == pytest.approx(mean, rel=0.05)


def test_shot_noise_has_the_variance_of_its_photons():
    changes = Changes.of({"shot": 60})
    noisy = changes.apply(torch.full((4, 3, 64, 64), 0.25), changes.at_limit(KEYS), keys=KEYS)
    assert noisy.mean() == pytest.approx(0.25, rel=0.01)
    assert noisy.var() == pytest.approx(0.25 / 60, rel=0.03)


def test_limits_are_read_as_people_type_them():
    typed = {"JPG": "quality 25", "Rotation": "±10deg", "translate": "2 px", "zoom": "10%"}
    typed |= {"gaussian_noise": "51/255", "motion-blur": np.float32(3), "pixelate": "0.5"}
    expected = {"rotate": 10, "shift": 2, "scale": 0.1, "motion": 3, "resolution": 0.5}
    assert Changes.of(typed).limits == (*expected.items(), ("noise", 0.2), ("jpeg", 25))
    for change in CHANGES.values():
        for strength in change.strengths(32, 32):
            assert change.limit(change.text(strength)) == pytest.approx(strength)
    changes = Changes.of({"rotate": 10, "shift": 1}, fill="Gray")
    assert changes.names == ("rotate", "shift_x", "shift_y")
    assert changes.text([-5, 0, 1]) == "rotation 5° clockwise, shift 1 pixel down"


@pytest.mark.parametrize(
    ("limits", "options", "words"),
    [
        ({"snow": 1}, {}, "choose from rotate, shift, .*jpeg"),
        ({}, {}, "choose from rotate"),
        ({"rotate": 5, "rotation": 6}, {}, "twice"),
        ({"rotate": 200}, {}, "up to 180°, such as rotate=10"),
        ({"rotate": "nan"}, {}, "degrees above 0"),
        ({"rotate": None}, {}, "degrees above 0"),
        ({"shift": -1}, {}, "pixels above 0"),
        ({"shift": "5%"}, {}, "pixels above 0"),
        ({"scale": 10}, {}, "below 100%, such as scale=20%"),
        ({"jpeg": 0.5}, {}, "1 to 100, such as jpeg=18"),
        ({"shot": 0.1}, {}, "photons"),
        ({"rotate": 5}, {"fill": "red"}, "black, white, grey, edge, reflect"),
        ({"rotate": 5}, {"bounds": (0, math.inf)}, "--range"),
    ],
)
def test_a_bad_limit_is_answered_with_what_would_work(limits, options, words):
    with pytest.raises(FeintError, match=words):
        Changes.of(limits, **options)


def test_only_pictures_that_are_large_enough_are_taken():
    changes = Changes.of({"defocus": 10})
    for shape in [(30,), (1, 16000), (224, 224, 3), (3, 8, 64, 64)]:
        with pytest.raises(FeintError, match="channels × height × width"):
            changes.check(shape)
    with pytest.raises(FeintError, match="at most 7"):
        changes.check((1, 28, 28))
