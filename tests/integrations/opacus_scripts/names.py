"""A two-way LSTM on characters, read at the end of each name."""

import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.layers import DPLSTM
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader


class Languages(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.guess = nn.Embedding(27, 6), nn.Linear(16, 4)
        self.reader = DPLSTM(6, 8, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, names):
        lengths = (names > 0).sum(1)
        packed = pack_padded_sequence(self.letters(names), lengths, True, enforce_sorted=False)
        last = self.reader(packed, None)[1][0]
        return self.guess(torch.cat([last[-2], last[-1]], 1))


def collate(rows):
    names, languages = zip(*rows, strict=True)
    return pad_sequence(names, batch_first=True), torch.tensor(languages)


net, engine = Languages(), PrivacyEngine(accountant="rdp")
data = [(torch.randint(1, 27, (2 + i % 5,)), i % 4) for i in range(96)]
net, optimizer, batches = engine.make_private(
    module=net,
    optimizer=torch.optim.SGD(net.parameters(), lr=1.0),
    data_loader=DataLoader(data, batch_size=32, collate_fn=collate),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for _ in range(2):
    for names, languages in batches:
        F.cross_entropy(net(names), languages).backward()
        optimizer.step()
        optimizer.zero_grad()
epsilon = engine.get_epsilon(1e-5)
