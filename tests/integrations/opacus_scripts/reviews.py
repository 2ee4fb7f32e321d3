"""A mean of embeddings, on a Hugging Face dataset of texts that are padded to one length."""

import datasets
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.verdict = nn.Embedding(50, 8), nn.Linear(8, 2)
        self.mean = nn.AdaptiveAvgPool1d(1)

    def forward(self, ids):
        return self.verdict(self.mean(self.words(ids).mT).squeeze().relu())


def collate(rows):
    return tuple(torch.stack([row[name] for row in rows]) for name in ("ids", "label"))


columns = {"ids": torch.randint(50, (96, 12)), "label": torch.randint(2, (96,))}
texts, net = datasets.Dataset.from_dict(columns).with_format("torch"), Sentiment()
engine = PrivacyEngine(accountant="rdp")
net, optimizer, batches = engine.make_private(
    module=net,
    optimizer=torch.optim.Adam(net.parameters()),
    data_loader=DataLoader(texts, batch_size=32, shuffle=True, collate_fn=collate),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for _ in range(2):
    for ids, labels in batches:
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(net.train()(ids), labels).backward()
        optimizer.step()
epsilon = engine.get_epsilon(1e-5)
