"""A small model and its data, the same in every process."""

import torch


class Net(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.side = torch.nn.Linear(8, 300), torch.nn.Linear(8, 300)
        self.last = torch.nn.Linear(300, 1)

    def forward(self, x, uses_side=True):
        return self.last((self.first(x) + (self.side(x) if uses_side else 0)).tanh())


def samples(count):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
    return x, x.sum(1, keepdim=True).sin()


def loss_of(model, x, y, **options):
    return torch.nn.functional.mse_loss(model(x, **options), y)


def assert_same(model, other):
    for got, want in zip(model.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-6)
