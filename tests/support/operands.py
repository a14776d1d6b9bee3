"""Seeded inputs, built without the quantiser, and ways to lay a tensor out awkwardly."""

import torch
from torch.utils._pytree import tree_leaves

import gemm_backends as gb
from support.oracle import BLOCKS, E4M3, E8M0, RECIPES, grid


def randn(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(dtype).to(device)


def scaled(shape, scaling, device="cpu", dtype=E4M3, scale_dtype=None):
    """Normal data with a different scale in every block, so that a misplaced scale shows."""
    block = BLOCKS.get(scaling, scaling)
    if (scale_dtype or (E8M0 if scaling == "mxfp8" else torch.float32)) == E8M0:
        scale = torch.randint(120, 125, grid(shape, block), dtype=torch.uint8)
    else:
        scale = 2 ** (torch.rand(grid(shape, block)) * 4 - 7)
    return gb.ScaledTensor((torch.randn(shape) * 24).clamp(-200, 200).to(dtype).to(device), scale.to(device), block)


def pair(m, n, k, recipe, device="cpu", dtypes=(E4M3, E4M3), leading=(), scale_dtype=None):
    """`a [..., m, k]` and the weight `[n, k]`."""
    a, b = RECIPES.get(recipe, recipe)
    return (
        scaled((*leading, m, k), a, device, dtypes[0], scale_dtype),
        scaled((n, k), b, device, dtypes[1], scale_dtype),
    )


def down_columns(a, offset=0, gap=0):
    """1x128 scales as a card's quantiser lays them out, `offset` words into memory that holds NaN around them."""
    if a.block != (1, 128):
        return a
    (m, stages), step = a.scale.shape, a.shape[0] + gap
    memory = torch.full((offset + stages * step - gap,), torch.nan, device=a.device)
    return rebuilt(a, scale=memory[offset:].as_strided((m, stages), (1, step)).copy_(a.scale))


def rebuilt(tensor, data=None, scale=None):
    return gb.ScaledTensor(
        tensor.data if data is None else data, tensor.scale if scale is None else scale, tensor.block
    )


def bits(tensor):
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def tiled(scale):
    """From the layout's definition: tiles of 128 x 4, each as 32 lines of four rows that lie 32 apart."""
    rows, columns = scale.shape
    padded = torch.nn.functional.pad(bits(scale), (0, -columns % 4, 0, -rows % 128), value=255)
    tiles = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(scale.dtype)


def poison(shape, like):
    """NaN in every float type but FNUZ, where it is the largest number."""
    size = torch.Size(shape).numel() * like.itemsize
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=like.device).view(like.dtype).view(shape)


def framed(m, n, dtype, device):
    """An output inside a larger poisoned one, and a check that nothing else was written."""
    frame = poison((m + 2, n + 16), torch.empty(0, dtype=dtype, device=device))
    out = frame[1:-1, 8:-8]
    return out, lambda: int(frame.isnan().sum()) == frame.numel() - out.numel()


LAYOUTS = ("transposed", "offset", "wide_rows", "aligned_wide_rows", "every_other")


def relaid(tensor, layout):
    """The same values in another layout, inside a poisoned buffer."""
    *leading, last = tensor.shape
    if layout == "transposed":
        view = poison(tensor.shape[::-1], tensor).permute(*reversed(range(tensor.dim())))
    elif layout == "offset":
        view = poison((tensor.numel() + 2,), tensor)[1:-1].view(tensor.shape)
    elif layout == "every_other":
        view = poison((*leading, 2 * last), tensor)[..., ::2]
    else:
        view = poison((*leading, last + (3 if layout == "wide_rows" else 32)), tensor)[..., :last]
    bits(view).copy_(bits(tensor))
    return view


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def far_apart(tensor, stride):
    """The same matrix with `stride` elements between its rows. The memory between them is never touched."""
    view = torch.empty_strided(tensor.shape, (stride, 1), dtype=tensor.dtype, device=tensor.device)
    bits(view).copy_(bits(tensor))
    return view


def held_bytes(prepared):
    holders = (prepared._stored, prepared._prepared, prepared._original)
    tensors = filter(torch.is_tensor, tree_leaves([vars(holder) for holder in holders if holder]))
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def uneven(*shape, dtype=torch.bfloat16, device="cpu"):
    """Magnitudes that differ by row and by column, so that every block has its own scale."""
    spread = 2 ** (torch.randn(shape[-2], 1) * 2) * 2 ** torch.randn(shape[-1])
    return (torch.randn(shape) * spread).to(dtype).to(device)
