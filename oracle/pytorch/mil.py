"""Implements attention-based multiple-instance learning (MIL; Ilse et al. 2018) in PyTorch."""

import torch
from torch import nn


class TorchMilNetwork(nn.Module):
    """A MIL classifier with "attention", "mean" or "max" pooling, for one bag at a time."""

    def __init__(self, pooling_name, feature_width, num_classes, hidden_width=128, gate_width=64):
        super().__init__()
        self.pooling_name = pooling_name
        # The buffer and layer names mirror the JAX model's weight keys.
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("deviation", torch.ones(feature_width))
        self.embed = nn.Linear(feature_width, hidden_width)
        self.linear = nn.Linear(hidden_width, num_classes)
        if pooling_name == "attention":
            self.gates = nn.Linear(hidden_width, 2 * gate_width)
            self.score = nn.Parameter(torch.zeros(gate_width))

    def forward(self, features):
        """Computes a bag's logits from its (tiles, feature_width) features."""
        return self.classify_bag(self.embed((features - self.mean) / self.deviation).relu_())

    def classify_bag(self, embeddings):
        """Pools a bag's (tiles, hidden_width) embeddings, and returns its logits."""
        if self.pooling_name != "attention":
            return self.linear(
                embeddings.mean(0) if self.pooling_name == "mean" else embeddings.amax(0)
            )
        content, gate = self.gates(embeddings).chunk(2, 1)
        scores = (content.tanh() * gate.sigmoid()) @ self.score.to(embeddings.dtype)
        return self.linear(scores.softmax(0) @ embeddings)
