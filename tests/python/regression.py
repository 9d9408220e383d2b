"""The model and loss of programs in which neither matters."""

import torch
import torch.nn.functional as F
from torch import nn
from zoo.model import my_share


def regressor():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 12))


def loss_of(forward, dtype=torch.float32):
    x, y = torch.randn(2, 16, 12).to(dtype)
    return F.mse_loss(forward(my_share(x)), my_share(y))
