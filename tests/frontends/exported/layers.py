"""The modules of the .pt2 files here. `python -m tests.frontends.exported.layers` writes them again, with PyTorch."""

import io
import json
import zipfile

import numpy as np
import pytest

from tests.frontends.exported import FOLDER, sample

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Decoder(nn.Module):
    """As in Llama, with Qwen's norm on each head of queries."""

    def __init__(self, width, heads=4, shared=2):
        super().__init__()
        self.head = width // heads
        self.first_norm, self.second_norm, self.q_norm = (
            nn.RMSNorm(width, 1e-6),
            nn.RMSNorm(width),
            nn.RMSNorm(self.head),
        )
        self.q, self.o = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.k, self.v = nn.Linear(width, shared * self.head), nn.Linear(width, shared * self.head, bias=False)
        self.gate_and_up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x, cos, sin):
        def rotated(heads):
            low, high = heads[..., : self.head // 2], heads[..., self.head // 2 :]
            return heads * cos + torch.cat([-high, low], -1) * sin

        normed = self.first_norm(x)
        q, k, v = (each(normed).view(*x.shape[:2], -1, self.head) for each in (self.q, self.k, self.v))
        q, k, v = (each.transpose(1, 2) for each in (self.q_norm(q), k, v))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(x.shape))
        gate, up = self.gate_and_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Encoder(nn.Module):
    """As in BERT."""

    def __init__(self):
        super().__init__()
        self.words, self.qkv, self.out = nn.Embedding(4, 8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.rest = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Dropout(), nn.Linear(12, 8))

    def forward(self, ids):
        x = self.words(ids)
        q, k, v = self.qkv(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
        seen = (ids > 0)[:, None, None, :] & (ids > 0)[:, None, :, None]  # some rows see nothing
        by_hand = (q @ k.transpose(-1, -2) / 2).masked_fill(~seen, -1e4).softmax(-1) @ v
        mixed = F.scaled_dot_product_attention(q, k, v, seen) + by_hand
        return self.rest(x + self.out(mixed.transpose(1, 2).flatten(2)))


class Residual(nn.Module):
    """As in ResNet, with its stem's pool and its head."""

    def __init__(self):
        super().__init__()
        first = nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
        self.main = nn.Sequential(*first, nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=2), nn.BatchNorm2d(6))
        self.shortcut, self.head = nn.Conv2d(4, 6, 1, 2), nn.Linear(6, 3)

    def forward(self, x):
        x = F.max_pool2d(x, 3, 2, 1)
        y = self.main(x)
        y += self.shortcut(x)
        return y.relu(), self.head(F.adaptive_avg_pool2d(y, 1).flatten(1)), F.avg_pool2d(y, 2)


class Assorted(nn.Module):
    def forward(self, a, b):
        rows = torch.arange(a.shape[0], dtype=a.dtype)[:, None]
        return (
            a.t().reshape(6, 4)[1::2, -3:].clone(),
            torch.stack([a.tril(1), a.triu(-1)], 1).sum((0, 1)) - a.amax(0) + a.mean(),
            torch.where(a > b, a.pow(2), 1 - b.sqrt()) + torch.add(a, rows, alpha=3).clamp(-1, 2),
            F.gelu(a, approximate="tanh") + F.leaky_relu(a, 0.2) + a.log_softmax(0) + a[-1].sigmoid(),
            torch.addmm(a[:, :4], a, a.t(), beta=2, alpha=0.5) + (a @ b)[None],
            F.conv1d(a[None], a.reshape(2, 4, 3), padding="same").split([1, 5], -1)[1],
        )


class Projection(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.ReLU())


class Unknown(nn.Module):
    def forward(self, a):
        return a.cumsum(0).flip(0).cumsum(1) + a.sort().values


def tokens(width, count):
    return {"x": (2, count, width), "cos": (count, width // 4), "sin": (count, width // 4)}


LENGTH = torch.export.Dim("length", max=4096)
# Each module with the shapes of its inputs, the dynamic ones, its type, and whether it is decomposed to Core ATen.
LAYERS = {
    "decoder": (Decoder(16), tokens(16, 4), ({1: LENGTH}, {0: LENGTH}, {0: LENGTH}), torch.float32, False),
    "decoder_core": (Decoder(16), tokens(16, 3), None, torch.float32, True),
    "decoder_f16": (Decoder(64), tokens(64, 16), None, torch.float16, False),
    "encoder": (Encoder(), {"ids": (2, 5)}, None, torch.float32, False),
    "encoder_core": (Encoder(), {"ids": (2, 5)}, None, torch.float32, True),
    "residual": (Residual(), {"x": (2, 4, 13, 13)}, None, torch.float32, False),
    "residual_core": (Residual(), {"x": (1, 4, 13, 13)}, None, torch.float32, True),
    "assorted": (Assorted(), {"a": (4, 6), "b": (6,)}, None, torch.float32, False),
    "projection": (Projection(), {"input": (8, 64)}, ({0: LENGTH},), torch.float16, False),
    "unknown": (Unknown(), {"a": (4, 6)}, None, torch.float32, False),
}
OTHER_LENGTH = 7  # at which the dynamic decoder runs


def exported(name):
    """Return the program, and the eager results."""
    module, shapes, dynamic, dtype, core = LAYERS[name]

    def filled(name, shape):
        array = torch.from_numpy(sample(name, shape, "int" if name == "ids" else "float"))
        return array.to(dtype) if array.is_floating_point() else array

    module = module.eval().to(dtype)
    module.load_state_dict({key: filled(key.replace(".", "_"), t.shape) for key, t in module.state_dict().items()})
    program = torch.export.export(module, tuple(map(filled, shapes, shapes.values())), dynamic_shapes=dynamic)
    shapes = tokens(16, OTHER_LENGTH) if name == "decoder" else shapes
    with torch.no_grad():
        results = module(*map(filled, shapes, shapes.values()))
    results = [each.numpy() for each in (results if isinstance(results, tuple) else [results])]
    return program.run_decompositions() if core else program, results


def main():
    def plain(fields):
        return {key: value for key, value in fields.items() if key not in ("stack_trace", "from_node")}

    for name in LAYERS:
        program, results = exported(name)
        torch.export.save(program, saved := io.BytesIO())
        np.savez(eager := io.BytesIO(), *results)
        with (
            zipfile.ZipFile(saved) as whole,
            zipfile.ZipFile(FOLDER / f"{name}.pt2", "w", zipfile.ZIP_DEFLATED) as part,
        ):
            graph = next(member for member in whole.namelist() if member.endswith("models/model.json"))
            part.writestr(graph, json.dumps(json.loads(whole.read(graph), object_hook=plain)))
            part.writestr("eager.npz", eager.getvalue())


if __name__ == "__main__":
    main()
