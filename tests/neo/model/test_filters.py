import numpy as np
import pytest
import torch
from scipy import ndimage

from skyvigil.neo.model import filters


@pytest.fixture(params=[False, True], ids=["whole", "holes"])
def images(request):
    images = torch.randn(3, 20, 27, generator=torch.Generator().manual_seed(0))
    if request.param:
        images[1, 8, 9] = torch.nan
    return images


def test_median_equals_kornia(images):
    torch.testing.assert_close(
        filters.median_3x3(images), filters.kornia_median(images), equal_nan=True
    )


def test_blur_equals_kornia(images):
    kernels = [
        filters.gaussian_kernel(torch.tensor(sigma), 3) for sigma in ([1, 2, 0.7], [0.8, 1, 3])
    ]
    ours, theirs = filters.blur(images, *kernels), filters.kornia_blur(images, *kernels)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_warp_equals_kornia(images):
    grid = 2.4 * torch.rand(3, 9, 11, 2, generator=torch.Generator().manual_seed(1)) - 1.2
    torch.testing.assert_close(
        filters.warp(images, grid), filters.kornia_warp(images, grid), equal_nan=True
    )


def test_blur_equals_scipy():
    image = torch.rand(1, 30, 30, generator=torch.Generator().manual_seed(2))
    kernel = filters.gaussian_kernel(torch.tensor([1.3]), 4)
    expected = ndimage.gaussian_filter(image[0].numpy(), 1.3, radius=4)[4:-4, 4:-4]
    np.testing.assert_allclose(filters.blur(image, kernel, kernel)[0], expected, atol=1e-6)
