"""DASO's two players. The notation follows the paper: I is the item domain, and S the social domain."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from kinrec.models.daso.initial_weights import InitialWeights
from kinrec.training.embeddings import EmbeddingTable, OutputLayer


class Mapping(nn.Module):
    """h of section 2.2: an MLP with three hidden layers.

    Orthogonal weights, zero biases and tanh start it as a rotation of small inputs, which keeps users apart. With
    `residual`, the input is added to the output, and it starts as the identity.
    """

    def __init__(self, dim: int, hidden: int, residual: bool) -> None:
        super().__init__()
        layers = [nn.Linear(*sizes) for sizes in pairwise([dim, hidden, hidden, hidden, dim])]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
        if residual:
            nn.init.zeros_(layers[-1].weight)
        self.layers = nn.Sequential(*(module for layer in layers[:-1] for module in (layer, nn.Tanh())), layers[-1])
        self.residual = residual

    def forward(self, users: Tensor) -> Tensor:
        mapped: Tensor = self.layers(users)
        return users + mapped if self.residual else mapped


class Player(nn.Module):
    """Three of the six embedding tables. The discriminators are one player: x^I, y^I and x^S (equations 2 and 7).

    `output_layers` has one layer per domain, and last the social one, whose embeddings are the users' in S.
    """

    def __init__(self, weights: InitialWeights, sparse: bool) -> None:
        super().__init__()
        outputs = zip([*weights.items, weights.social_side_users], weights.biases, strict=True)
        self.output_layers = [OutputLayer(embeddings, bias, sparse) for embeddings, bias in outputs]
        self.registered_output_layers = nn.ModuleList(self.output_layers)  # Indexing this would lose their type.
        self.item_side = EmbeddingTable(weights.item_side_users, sparse)
        self.social_side = self.output_layers[-1].embeddings


class Generators(Player):
    """p^I, q^I and p^S, and the mappings between I and S."""

    def __init__(self, weights: InitialWeights, sparse: bool, create_mapping: Callable[[], nn.Module]) -> None:
        super().__init__(weights, sparse)
        self.social_to_item, self.item_to_social = create_mapping(), create_mapping()
